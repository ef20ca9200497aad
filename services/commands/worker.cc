#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/text.h"
#include "cli/pipeline_file.h"
#include "cli/stop.h"
#include "config/settings.h"
#include "pipeline/python.h"
#include "pipeline/worker/launch.h"
#include "worker/echo.h"
#include "worker/init.h"

namespace tensorferry::cli {
namespace {

using pipeline::ReplicaSpec;
using pipeline::StageSpec;

const StageSpec& ChosenStage(const pipeline::Spec& spec, const Invocation& invocation) {
  if (invocation.Has("--stage")) return spec.Stage(invocation.Get("--stage"));
  if (spec.stages.size() == 1) return spec.stages[0];
  std::vector<std::string> names;
  names.reserve(spec.stages.size());
  for (const StageSpec& stage : spec.stages) names.push_back(stage.name);
  throw UsageError(fmt::format("give --stage, with one of: {}", fmt::join(names, ", ")));
}

const ReplicaSpec& ChosenReplica(const StageSpec& stage, const Invocation& invocation) {
  if (!invocation.Has("--replica") && stage.replicas.size() == 1) return stage.replicas[0];
  const std::string wanted = invocation.Has("--replica") ? invocation.Get("--replica") : "";
  if (const auto found = std::ranges::find(stage.replicas, wanted, &ReplicaSpec::text);
      found != stage.replicas.end())
    return *found;
  std::vector<std::string> choices;
  for (const ReplicaSpec& replica : stage.replicas) {
    if (wanted == std::to_string(choices.size())) return replica;
    choices.push_back(fmt::format("{} or {}", choices.size(), replica.text));
  }
  throw UsageError(fmt::format("give --replica, with one of: {}", fmt::join(choices, ", ")));
}

void UnderlayWorker(Invocation& invocation) {
  const pipeline::Spec spec = ReadSpec(invocation);
  const StageSpec& stage = ChosenStage(spec, invocation);
  spec.Apply(stage, ChosenReplica(stage, invocation), invocation.config);
}

// An endpoint that the handler makes, here or in a child, takes its settings from the environment.
void ExportSettings(const Config& config) {
  // These are a port or a claim of memory, which only one endpoint can have.
  constexpr std::array<std::string_view, 4> kWorkersOwn = {"listen", "advertise", "metrics.listen",
                                                           "arena.max"};
  const bool has_file = std::getenv("TENSORFERRY_CONFIG") != nullptr;
  for (const config::Setting& setting : config::Settings()) {
    if (std::ranges::count(kWorkersOwn, setting.key) > 0) continue;
    const std::string variable = config::VariableName(setting);
    const std::string value = config::Show(setting, config);
    if (value != config::Show(setting, Config()) || has_file ||
        std::getenv(variable.c_str()) != nullptr)
      // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread reads it.
      ::setenv(variable.c_str(), value.c_str(), 1);
  }
}

void ExportEnvironment(const pipeline::Launch& launch) {
  constexpr std::string_view kReplica = "{replica}";
  for (auto [name, value] : launch.stage.env) {
    for (std::size_t at = value.find(kReplica); at != std::string::npos; at = value.find(kReplica))
      value.replace(at, kReplica.size(), std::to_string(launch.replica));
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread reads it.
    ::setenv(name.c_str(), value.c_str(), 1);
  }
}

[[noreturn]] void Become(std::vector<std::string> line, const pipeline::Launch& launch) {
  ExportSettings(launch.config);
  ExportEnvironment(launch);
  for (std::string& argument : launch.ToArguments()) line.push_back(std::move(argument));
  std::vector<char*> argv;
  argv.reserve(line.size() + 1);
  for (std::string& argument : line) argv.push_back(argument.data());
  argv.push_back(nullptr);
  ::execvp(argv[0], argv.data());
  throw ConfigError(fmt::format("stage {}: cannot run {}: {}", base::Quote(launch.stage.name),
                                base::Quote(line[0]), base::FormatErrno(errno)));
}

int RunWorkerCommand(const Invocation& invocation) {
  pipeline::Launch launch{.spec = ReadSpec(invocation)};
  const StageSpec& stage = launch.stage = ChosenStage(launch.spec, invocation);
  const ReplicaSpec& replica = ChosenReplica(stage, invocation);
  if (invocation.Has("--name") && replica.kind == ReplicaSpec::Kind::kName) {
    throw UsageError(fmt::format("the gateway knows this replica as {}, so it takes no --name",
                                 base::Quote(replica.name)));
  }
  launch.name = invocation.Has("--name") ? invocation.Get("--name") : replica.name;
  launch.replica = &replica - stage.replicas.data();
  const bool has_own_port = std::ranges::count(stage.settings, "metrics.listen",
                                               &pipeline::Settings::value_type::first) > 0;
  launch.config = ServiceConfig(invocation, has_own_port && stage.replicas.size() == 1);

  // Until its handler has loaded, a worker holds nothing, and a signal may end it at once.
  if (::getpid() == 1) worker::ForkFromInit();
  ReleaseStopSignals();
  ThrowIfStopRequested();
  if (stage.language == StageSpec::Language::kProgram) Become({stage.handler}, launch);
  if (stage.language == StageSpec::Language::kPython)
    Become(pipeline::PythonCommand("tensorferry._worker"), launch);
  pipeline::RunWorker(launch, [&](const StageOptions&) { return worker::MakeEcho(stage.delay); });
  return EXIT_SUCCESS;
}

Command WorkerCommand() {
  return {
      .name = "worker",
      .summary = "Run one replica of one stage of a pipeline file",
      .examples = {"tensorferry worker pipelines.yaml --stage prefill",
                   "tensorferry worker pipelines.yaml --stage decode --replica 1"},
      .parameters =
          {FileParameter(),
           {"--stage", "NAME", "Needed if the file has several."},
           {"--replica", "WHICH",
            "As the stage lists it, or its place from 0. Needed if the stage lists several."},
           {"--name", "NAME",
            "For a replica that is listed by address: its endpoint's name. Default: STAGE.PLACE."},
           LocalParameter(),
           CopyParameter()},
      .kind = Kind::kService,
      .underlay = UnderlayWorker,
      .run = RunWorkerCommand};
}

const Registration kWorkerRegistration(WorkerCommand);

}  // namespace
}  // namespace tensorferry::cli
