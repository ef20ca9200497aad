#include <fmt/core.h>
#include <sysexits.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <tuple>

#include "base/text.h"
#include "cli/settings.h"
#include "cli/terminal.h"
#include "config/yaml_file.h"
#include "gateway/server.h"
#include "inspect/checks.h"
#include "inspect/processes.h"

namespace tensorferry::inspect {
namespace {

constexpr std::array kLevelNames = {"ok", "warning", "error"};

using State = PipelineProcess::State;

std::vector<PipelineProcess> Subjects(cli::Invocation invocation) {
  const auto resolve = [&](const Config& beneath) {
    invocation.config = beneath;
    cli::ResolveSettings({}, invocation);
    return invocation.config;
  };
  const std::string file = invocation.Has(cli::kConfigFlag) ? invocation.Get(cli::kConfigFlag) : "";
  if (file.empty() || !config::YamlFile(file, "settings file").root()["pipelines"].IsDefined())
    return {{"an endpoint", resolve({})}};

  const pipeline::Spec spec = pipeline::Spec::Read(file);
  invocation.values[cli::kConfigFlag].clear();
  std::vector<PipelineProcess> processes = ProcessesOf(spec, resolve);
  if (processes.front().state == State::kToStart) gateway::CheckGateway(spec.gateway);
  return processes;
}

std::string DescribeStart(const std::vector<PipelineProcess>& processes) {
  if (processes.size() == 1) return "an endpoint with these settings would start now";
  const auto count = [&](State state) {
    return std::ranges::count(processes, state, &PipelineProcess::state);
  };
  if (count(State::kRunning) == 0) {
    return "the gateway and each replica would start now. Handlers were not loaded";
  }
  return fmt::format(
      "of the gateway and the replicas, {} already run here, {} would start now, and {} belong on "
      "other nodes",
      count(State::kRunning), count(State::kToStart), count(State::kElsewhere));
}

// Starts each process's endpoint for a moment, so that the answer is what a real start would give.
Finding TryToStart(const std::vector<PipelineProcess>& processes) {
  std::vector<Endpoint> together;
  for (PipelineProcess process : processes) {
    if (process.state != State::kToStart) continue;
    process.config.log_level = LogLevel::kOff;
    process.config.cuda_device.reset();
    try {
      together.emplace_back("", process.config);
      if (!process.shares_node) together.pop_back();
    } catch (const Error& error) {
      return {"start", Finding::Level::kError, process.name + " would not start", error.what()};
    }
  }
  return {.check = "start", .detail = DescribeStart(processes)};
}

std::vector<Finding> Examine(const cli::Invocation& invocation) {
  std::vector<PipelineProcess> processes;
  try {
    processes = Subjects(invocation);
  } catch (const ConfigError& error) {
    return {{"start", Finding::Level::kError, "the settings are wrong, so nothing would start",
             error.what()}};
  }
  const auto demand = [](const PipelineProcess& process) {
    return std::tuple(process.state == State::kToStart, process.state == State::kRunning,
                      process.config.arena_max);
  };
  const PipelineProcess& largest = *std::ranges::max_element(processes, {}, demand);
  std::vector<Finding> findings = CheckMachine(largest.config, largest.state == State::kRunning);
  findings.push_back(TryToStart(processes));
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
