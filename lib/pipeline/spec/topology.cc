#include "pipeline/spec/topology.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/text.h"

namespace tensorferry::pipeline {
namespace {

using flow::Graph;

constexpr std::size_t kMostSources = 64;

// "a, b" is one name to YAML, unless it is in brackets.
std::string ListHint(const std::string& text) {
  return text.find(',') == std::string::npos
             ? ""
             : fmt::format(". For a list, write [{}]", base::Printable(text));
}

}  // namespace

void TopologyReader::AddStage(const Field& item, const std::string& name, Keys keys) {
  if (!indexes_.emplace(name, items_.size()).second)
    item.Fail(base::Quote(name) + " is in this pipeline twice");
  pipeline_.stages.push_back(name);
  pipeline_.intakes.push_back({.join = keys.join});
  items_.push_back(item);
  keys_.push_back(std::move(keys));
}

std::size_t TopologyReader::IndexOf(const Field& name) const {
  const std::string text = name.Text();
  if (const auto found = indexes_.find(text); found != indexes_.end()) return found->second;
  constexpr std::size_t kShownStages = 20;
  const std::span shown(pipeline_.stages.data(), std::min(pipeline_.stages.size(), kShownStages));
  name.Fail(fmt::format("{} is no stage of this pipeline, which has {}{}{}", base::Quote(text),
                        fmt::join(shown, ", "),
                        name.key() == "from" ? ". The client is $client" : "", ListHint(text)));
}

std::vector<std::size_t> TopologyReader::SourcesOf(std::size_t stage) const {
  if (keys_[stage].from.empty()) return {stage == 0 ? Graph::kClient : stage - 1};
  const Field& from = keys_[stage].from.front();
  std::vector<std::size_t> sources;
  for (const Field& name : from.Items()) {
    const std::size_t source = name.Text() == kClientName ? Graph::kClient : IndexOf(name);
    if (std::ranges::count(sources, source) > 0)
      name.Fail(base::Quote(name.Text()) + " is listed twice");
    if (sources.size() == kMostSources)
      name.Fail(fmt::format("a stage has at most {} sources", kMostSources));
    sources.push_back(source);
  }
  if (sources.empty())
    from.Fail(fmt::format("nothing reaches {}. Name earlier stages, or $client",
                          base::Quote(pipeline_.stages[stage])));
  return sources;
}

void TopologyReader::RefuseLaterSource(std::size_t stage,
                                       const std::vector<std::vector<std::size_t>>& sources) const {
  for (const std::size_t later : sources[stage]) {
    if (later == Graph::kClient || later < stage) continue;
    std::set<std::size_t> before = {later};
    for (std::vector<std::size_t> open = {later}; !open.empty();) {
      const std::size_t next = open.back();
      open.pop_back();
      for (const std::size_t source : sources[next]) {
        if (source != Graph::kClient && before.insert(source).second) open.push_back(source);
      }
    }
    const std::string name = base::Quote(pipeline_.stages[stage]);
    const std::string other = base::Quote(pipeline_.stages[later]);
    const Field& from = keys_[stage].from.front();
    if (later == stage) from.Fail(name + " is its own source, which is a cycle");
    if (before.contains(stage))
      from.Fail(fmt::format("{} and {} feed each other, which is a cycle", name, other));
    from.Fail(fmt::format("{} is a source of {}, so list it first", other, name));
  }
}

void TopologyReader::ReadWhen(std::size_t stage, const std::vector<std::size_t>& sources) {
  if (keys_[stage].when.empty()) return;
  const Field& when = keys_[stage].when.front();
  const std::vector<TensorSpec>& inputs = pipeline_.inputs.tensors;
  const bool gets_only_inputs = !inputs.empty() && sources == std::vector{Graph::kClient};
  for (const Field& name : when.Items()) {
    const std::string text = name.Text();
    if (text.find(',') != std::string::npos && when.value().IsScalar())
      name.Fail("expected one tensor" + ListHint(text));
    if (gets_only_inputs && std::ranges::count(inputs, text, &TensorSpec::name) == 0) {
      name.Fail(fmt::format("nothing reaches {}, since {} is not among the pipeline's inputs",
                            base::Quote(pipeline_.stages[stage]), base::Quote(text)));
    }
    pipeline_.intakes[stage].when.push_back(text);
  }
  if (pipeline_.intakes[stage].when.empty()) when.Fail("expected the names of tensors");
}

void TopologyReader::Finish() {
  Graph& graph = pipeline_.graph;
  graph.stages = items_.size();
  std::vector<std::vector<std::size_t>> sources;
  sources.reserve(graph.stages);
  for (std::size_t stage = 0; stage < graph.stages; ++stage) sources.push_back(SourcesOf(stage));
  for (std::size_t stage = 0; stage < graph.stages; ++stage) {
    RefuseLaterSource(stage, sources);
    ReadWhen(stage, sources[stage]);
    const auto always_runs = [&](std::size_t source) {
      return source == Graph::kClient || pipeline_.intakes[source].always_runs;
    };
    pipeline_.intakes[stage].always_runs =
        keys_[stage].when.empty() && std::ranges::any_of(sources[stage], always_runs);
    for (const std::size_t source : sources[stage]) graph.edges.push_back({source, stage});
  }
  if (reply_.empty()) return graph.edges.push_back({graph.stages - 1, Graph::kClient});
  std::set<std::size_t> replying;
  for (const Field& name : reply_.front().Items()) {
    if (!replying.insert(IndexOf(name)).second)
      name.Fail(base::Quote(name.Text()) + " is listed twice");
    graph.edges.push_back({IndexOf(name), Graph::kClient});
  }
  if (replying.empty()) reply_.front().Fail("expected the stages whose outputs reach the client");
}

}  // namespace tensorferry::pipeline
