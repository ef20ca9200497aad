#include <sysexits.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "base/yaml_file.h"
#include "cli/settings.h"
#include "cli/terminal.h"
#include "gateway/server.h"
#include "inspect/checks.h"

namespace tensorferry::inspect {
namespace {

constexpr std::array kLevelNames = {"ok", "warning", "error"};

// A process that the settings describe.
struct Subject {
  std::string name;
  Config config;
  bool shares_node = false;  // With the others that do.
};

std::vector<Subject> Subjects(cli::Invocation invocation) {
  const auto resolve = [&](const Config& beneath) {
    invocation.config = beneath;
    cli::ResolveSettings({}, invocation);
    return invocation.config;
  };
  const std::string file = invocation.Has(cli::kConfigFlag) ? invocation.Get(cli::kConfigFlag) : "";
  if (file.empty() || !base::YamlFile(file, "settings file").root()["pipelines"].IsDefined())
    return {{"an endpoint", resolve({})}};

  const pipeline::Spec spec = pipeline::Spec::Read(file);
  gateway::CheckGateway(spec.gateway);
  invocation.values[cli::kConfigFlag].clear();
  Config config;
  spec.Apply(spec.gateway.settings, config);
  std::vector<Subject> subjects = {{"the gateway", resolve(config), true}};
  for (const pipeline::StageSpec& stage : spec.stages) {
    for (const pipeline::ReplicaSpec& replica : stage.replicas) {
      config = {};
      spec.Apply(stage, replica, config);
      const bool is_here = replica.kind == pipeline::ReplicaSpec::Kind::kName;
      subjects.push_back({"replica " + replica.name, resolve(config), is_here});
      // The address is another node's.
      Config& resolved = subjects.back().config;
      if (!is_here && !resolved.listen.empty() && !resolved.listen.starts_with("tcp://127."))
        resolved.listen = "tcp://0.0.0.0:0";
    }
  }
  return subjects;
}

// Really starts each, for a moment, so that the answer cannot differ from the truth.
Finding TryToStart(const std::vector<Subject>& subjects) {
  std::vector<Endpoint> together;
  for (Subject subject : subjects) {
    subject.config.log_level = LogLevel::kOff;
    subject.config.cuda_device.reset();
    try {
      together.emplace_back("", subject.config);
      if (!subject.shares_node) together.pop_back();
    } catch (const Error& error) {
      return {"start", Finding::Level::kError, subject.name + " would not start", error.what()};
    }
  }
  return {.check = "start",
          .detail = subjects.size() == 1
                        ? "an endpoint with these settings would start now"
                        : "the gateway and each replica would start now. Handlers were not loaded"};
}

std::vector<Finding> Examine(const cli::Invocation& invocation) {
  std::vector<Subject> subjects;
  try {
    subjects = Subjects(invocation);
  } catch (const ConfigError& error) {
    return {{"start", Finding::Level::kError, "the settings are wrong, so nothing would start",
             error.what()}};
  }
  const auto claim = [](const Subject& subject) { return subject.config.arena_max; };
  std::vector<Finding> findings = CheckMachine(std::ranges::max(subjects, {}, claim).config);
  findings.push_back(TryToStart(subjects));
  return findings;
}

int RunDoctor(const cli::Invocation& invocation) {
  const std::vector<Finding> findings = Examine(invocation);
  const bool would_start = findings.back().level != Finding::Level::kError;
  nlohmann::ordered_json json = {{"would_start", would_start}};
  std::vector<cli::Row> rows;
  for (const Finding& finding : findings) {
    const char* level = kLevelNames.at(static_cast<std::size_t>(finding.level));
    json["findings"].push_back({{"check", finding.check},
                                {"status", level},
                                {"detail", finding.detail},
                                {"fix", finding.fix}});
    rows.push_back({level, finding.check, base::Printable(finding.detail)});
    if (!finding.fix.empty()) rows.push_back({"", "  fix:", base::Printable(finding.fix)});
  }
  invocation.Has("--json")
      ? cli::PrintLine(json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace))
      : cli::PrintTable(rows, 3);
  return would_start ? EXIT_SUCCESS : EX_CONFIG;
}

cli::Command DoctorCommand() {
  return {
      .name = "doctor",
      .summary = "Check this machine, and whether a settings or pipeline file would start on it",
      .examples = {"tensorferry doctor", "tensorferry doctor --config pipelines.yaml --json"},
      .parameters = {{"--json", "", "Print JSON instead of a table."}},
      .kind = cli::Kind::kChecker,
      .run = RunDoctor};
}

const cli::Registration kDoctorRegistration(DoctorCommand);

}  // namespace
}  // namespace tensorferry::inspect
