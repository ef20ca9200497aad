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
#include "inspect/subjects.h"

namespace tensorferry::inspect {
namespace {

constexpr std::array kLevelNames = {"ok", "warning", "error"};

using State = Subject::State;

std::vector<Subject> Subjects(cli::Invocation invocation) {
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
  std::vector<Subject> subjects = SubjectsOf(spec, resolve);
  if (subjects.front().state == State::kToStart) gateway::CheckGateway(spec.gateway);
  return subjects;
}

std::string DescribeStart(const std::vector<Subject>& subjects) {
  if (subjects.size() == 1) return "an endpoint with these settings would start now";
  const auto count = [&](State state) {
    return std::ranges::count(subjects, state, &Subject::state);
  };
  if (count(State::kRunning) == 0) {
    return "the gateway and each replica would start now. Handlers were not loaded";
  }
  return fmt::format(
      "of the gateway and the replicas, {} already run here, {} would start now, and {} belong on "
      "other nodes",
      count(State::kRunning), count(State::kToStart), count(State::kElsewhere));
}

// Really starts each, for a moment, so that the answer cannot differ from the truth.
Finding TryToStart(const std::vector<Subject>& subjects) {
  std::vector<Endpoint> together;
  for (Subject subject : subjects) {
    if (subject.state != State::kToStart) continue;
    subject.config.log_level = LogLevel::kOff;
    subject.config.cuda_device.reset();
    try {
      together.emplace_back("", subject.config);
      if (!subject.shares_node) together.pop_back();
    } catch (const Error& error) {
      return {"start", Finding::Level::kError, subject.name + " would not start", error.what()};
    }
  }
  return {.check = "start", .detail = DescribeStart(subjects)};
}

std::vector<Finding> Examine(const cli::Invocation& invocation) {
  std::vector<Subject> subjects;
  try {
    subjects = Subjects(invocation);
  } catch (const ConfigError& error) {
    return {{"start", Finding::Level::kError, "the settings are wrong, so nothing would start",
             error.what()}};
  }
  const auto demand = [](const Subject& subject) {
    return std::tuple(subject.state == State::kToStart, subject.state == State::kRunning,
                      subject.config.arena_max);
  };
  const Subject& largest = *std::ranges::max_element(subjects, {}, demand);
  std::vector<Finding> findings = CheckMachine(largest.config, largest.state == State::kRunning);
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
