#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "base/text.h"
#include "cli/pipeline_file.h"
#include "cli/terminal.h"

namespace tensorferry::cli {
namespace {

using pipeline::flow::Graph;

// Mermaid reads a label as HTML and Markdown, so each mark becomes a numbered entity.
std::string MermaidText(std::string_view text) {
  std::string safe;
  for (const char c : base::Printable(text)) {
    const auto byte = static_cast<unsigned char>(c);
    const bool is_plain = byte > 127 || std::isalnum(byte) != 0 || c == '.' || c == '-' || c == ' ';
    safe += is_plain ? std::string(1, c) : fmt::format("#{};", byte);
  }
  return safe;
}

void PrintGraph(const pipeline::Spec& spec, const pipeline::PipelineSpec& one, std::size_t number) {
  const auto node = [&](std::size_t stage, const char* client) {
    return stage == Graph::kClient ? fmt::format("p{}{}", number, client)
                                   : fmt::format("p{}s{}", number, stage);
  };
  PrintLine(fmt::format(R"(  subgraph p{} ["{}"])", number, MermaidText(one.name)));
  PrintLine(fmt::format("    {}([client])", node(Graph::kClient, "in")));
  for (std::size_t i = 0; i < one.stages.size(); ++i) {
    const std::uint32_t batch = spec.Stage(one.stages[i]).batch_size;
    PrintLine(fmt::format(R"(    {}["{}{}{}"])", node(i, ""), MermaidText(one.stages[i]),
                          one.intakes[i].join ? "<br>join" : "",
                          batch == 0 ? "" : fmt::format("<br>batch {}", batch)));
  }
  PrintLine(fmt::format("    {}([client])", node(Graph::kClient, "out")));
  for (const auto [from, to] : one.graph.edges) {
    std::vector<std::string> when;
    if (to != Graph::kClient)
      std::ranges::transform(one.intakes[to].when, std::back_inserter(when), MermaidText);
    const std::string label = when.empty() ? "" : fmt::format(R"(|"{}"|)", fmt::join(when, ", "));
    PrintLine(fmt::format("    {} -->{} {}", node(from, "in"), label, node(to, "out")));
  }
  PrintLine("  end");
}

int RunGraph(const Invocation& invocation) {
  const pipeline::Spec spec = pipeline::Spec::Read(invocation.Get("FILE"));
  const bool has_choice = invocation.Has("--pipeline");
  const pipeline::PipelineSpec* const chosen =
      has_choice ? spec.FindPipeline(invocation.Get("--pipeline")) : nullptr;
  if (has_choice && chosen == nullptr)
    throw UsageError("the file has no pipeline " + base::Quote(invocation.Get("--pipeline")));
  PrintLine("flowchart LR");
  for (std::size_t i = 0; i < spec.pipelines.size(); ++i) {
    if (!has_choice || chosen == &spec.pipelines[i]) PrintGraph(spec, spec.pipelines[i], i);
  }
  return EXIT_SUCCESS;
}

Command GraphCommand() {
  return {.name = "graph",
          .summary = "Check a pipeline file, and print its graphs as Mermaid",
          .examples = {"tensorferry graph pipelines.yaml --pipeline omni"},
          .parameters = {{"FILE", "", "The pipeline file.", Arity::kRequired},
                         {"--pipeline", "NAME", "Only this one."}},
          .run = RunGraph};
}

const Registration kGraphRegistration(GraphCommand);

}  // namespace
}  // namespace tensorferry::cli
