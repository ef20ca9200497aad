#include <cstdlib>

#include "bench/idle.h"
#include "bench/race.h"
#include "bench/scale.h"
#include "cli/command.h"
#include "cli/terminal.h"
#include "cli/worker.h"

namespace tensorferry::bench {
namespace {

constexpr std::uint64_t kDefaultRounds = 40;

Results Measure(std::uint64_t rounds, const Config& config) {
  Results results{.rounds = rounds, .idle = MeasureIdle(config)};
  const cli::ProgressBar bar;
  const std::span<const Workload> workloads = Workloads();
  for (std::size_t i = 0; i < workloads.size(); ++i) {
    results.races.push_back(RunRace(i, rounds, config, [&](std::uint64_t done) {
      bar.Draw(
          static_cast<double>(i * rounds + done) / static_cast<double>(workloads.size() * rounds),
          workloads[i].name);
    }));
  }
  return results;
}

int Run(const cli::Invocation& invocation) {
  const std::uint64_t rounds = invocation.Count("--rounds").value_or(kDefaultRounds);
  const Config config = cli::PrivateConfig(invocation.config, "bench");
  if (invocation.Has("--scale")) {
    const ScaleResults results{MeasureScaling(rounds, config), MeasureReclaim(rounds, config)};
    (invocation.Has("--json") ? PrintScaleJson : PrintScaleTable)(results);
    return EXIT_SUCCESS;
  }
  const Results results = Measure(rounds, config);
  (invocation.Has("--json") ? PrintJson : PrintTables)(results);
  return EXIT_SUCCESS;
}

cli::Command Describe() {
  return {.name = "bench",
          .summary = "Time messages beside memcpy, a file per tensor and plain ZeroMQ",
          .examples = {"tensorferry bench", "tensorferry bench --json --rounds 100"},
          .parameters = {{"--json", "", "Print JSON instead of tables."},
                         {"--scale", "",
                          "Instead, time large loads beside small ones, and recovery from a kill."},
                         {"--rounds", "N",
                          fmt::format("Rounds after the warm-up. Default: {}.", kDefaultRounds)}},
          .run = Run};
}

const cli::Registration kRegistration(Describe);

}  // namespace
}  // namespace tensorferry::bench
