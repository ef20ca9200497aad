#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/text.h"
#include "cli/command.h"
#include "cli/terminal.h"
#include "config/units.h"
#include "diagnostics/bench/comparison.h"
#include "diagnostics/bench/idle.h"
#include "diagnostics/bench/runner.h"
#include "diagnostics/bench/scale.h"
#include "diagnostics/bench/trace.h"
#include "diagnostics/bench/two_hosts.h"
#include "diagnostics/common/subprocess.h"

namespace tensorferry::diagnostics::bench {
namespace {

constexpr std::uint64_t kDefaultRounds = 40;

Results Measure(const std::vector<Workload>& workloads, std::uint64_t rounds,
                const Config& config) {
  Results results{.rounds = rounds, .idle = MeasureIdle(config)};
  const cli::ProgressBar bar;
  for (std::size_t i = 0; i < workloads.size(); ++i) {
    results.workloads.push_back(RunWorkload(workloads[i], rounds, config, [&](std::uint64_t done) {
      bar.Draw(
          static_cast<double>(i * rounds + done) / static_cast<double>(workloads.size() * rounds),
          workloads[i].name);
    }));
  }
  return results;
}

struct Mode {
  const char* flag;
  std::uint64_t default_size;
  Comparisons (*compare)(std::uint64_t bytes, std::uint64_t rounds, const Config& config);
};

constexpr std::array kModes = {Mode{"--device", 256 * kMiB, CompareDeviceCopies},
                               Mode{"--gateway", 64 * kMiB, CompareGateway},
                               Mode{"--loads", kGiB, CompareLoads},
                               Mode{"--pages", 64 * kMiB, ComparePages},
                               Mode{"--pin", 4 * kGiB, ComparePinning},
                               Mode{"--rdma", 64 * kMiB, CompareRdma}};

// Null unless one of `kModes` was asked for.
const Mode* ChooseMode(const cli::Invocation& invocation) {
  std::vector<std::string> given;
  for (const char* flag : {"--call", "--only", "--scale", "--serve", "--tcp", "--trace"}) {
    if (invocation.Has(flag)) given.emplace_back(flag);
  }
  const Mode* chosen = nullptr;
  for (const Mode& mode : kModes) {
    if (!invocation.Has(mode.flag)) continue;
    given.emplace_back(mode.flag);
    chosen = &mode;
  }
  if (given.size() > 1)
    throw cli::UsageError(fmt::format("give only one of {} and {}", given[0], given[1]));
  if (invocation.Has("--size") &&
      (given.empty() || given[0] == "--only" || given[0] == "--scale" || given[0] == "--serve")) {
    throw cli::UsageError(
        "--size goes with --call, --device, --gateway, --loads, --pages, --pin, --rdma, --tcp or "
        "--trace");
  }
  return chosen;
}

std::uint64_t SizeFor(std::uint64_t by_default, const cli::Invocation& invocation) {
  if (!invocation.Has("--size")) return by_default;
  try {
    const std::uint64_t size = config::ParseSize(invocation.Get("--size"));
    if (size >= kMiB && size <= 64 * kGiB) return size;
  } catch (const Error& error) {
    throw cli::UsageError(std::string("--size: ") + error.what());
  }
  throw cli::UsageError("--size takes 1MiB to 64GiB, not " + base::Quote(invocation.Get("--size")));
}

std::vector<Workload> ChooseWorkloads(const cli::Invocation& invocation) {
  if (invocation.Has("--tcp")) return TcpWorkloads(SizeFor(64 * kMiB, invocation));
  std::vector<Workload> all = Workloads();
  if (!invocation.Has("--only")) return all;
  std::string names;
  for (const Workload& workload : all) {
    if (workload.name == invocation.Get("--only")) return {workload};
    names += fmt::format("{}{}", names.empty() ? "" : ", ", base::Quote(workload.name));
  }
  throw cli::UsageError(
      fmt::format("--only takes one of {}, not {}", names, base::Quote(invocation.Get("--only"))));
}

int RunBench(const cli::Invocation& invocation) {
  const std::uint64_t rounds = invocation.Count("--rounds").value_or(kDefaultRounds);
  const Config config = PrivateConfig(invocation.config, "bench");
  if (const Mode* mode = ChooseMode(invocation)) {
    const Comparisons results =
        mode->compare(SizeFor(mode->default_size, invocation), rounds, config);
    invocation.Has("--json") ? results.PrintJson() : results.PrintTables();
    return EXIT_SUCCESS;
  }
  if (invocation.Has("--serve")) {
    ServeLink(invocation.config);
    return EXIT_SUCCESS;
  }
  if (invocation.Has("--call")) {
    const Comparisons results = CompareOverLink(
        invocation.Get("--call"), SizeFor(64 * kMiB, invocation), rounds, invocation.config);
    invocation.Has("--json") ? results.PrintJson() : results.PrintTables();
    return EXIT_SUCCESS;
  }
  if (invocation.Has("--trace")) {
    ReplayTrace(invocation.Get("--trace"), SizeFor(64 * kMiB, invocation), config,
                invocation.Has("--json"));
    return EXIT_SUCCESS;
  }
  if (invocation.Has("--scale")) {
    const ScaleResults results{MeasureScaling(rounds, config), MeasureReclaim(rounds, config)};
    (invocation.Has("--json") ? PrintScaleJson : PrintScaleTable)(results);
    return EXIT_SUCCESS;
  }
  const Results results = Measure(ChooseWorkloads(invocation), rounds, config);
  (invocation.Has("--json") ? PrintJson : PrintTables)(results);
  return EXIT_SUCCESS;
}

cli::Command BenchCommand() {
  return {.name = "bench",
          .summary = "Time messages beside memcpy, a file per tensor and plain ZeroMQ",
          .examples = {"tensorferry bench", "tensorferry bench --json --rounds 100"},
          .parameters =
              {{"--json", "", "Print JSON instead of tables."},
               {"--only", "ROW", "Time only this row, such as 'decode step'."},
               {"--scale", "",
                "Instead, time large loads beside small ones, and recovery from a kill."},
               {"--tcp", "", "Instead, time TCP and TLS on loopback beside bare connections."},
               {"--serve", "", "Instead, answer --call from other hosts. It needs --listen."},
               {"--call", "ADDRESS", "Instead, time the link to a host that runs --serve."},
               {"--device", "", "Instead, time copies between a GPU and the arena."},
               {"--gateway", "", "Instead, time a gateway beside bare gRPC, and overload it."},
               {"--loads", "",
                "Instead, time buffers, many receivers, and small messages beside a large one."},
               {"--trace", "FILE", "Instead, replay requests as KV transfers."},
               {"--pages", "", "Instead, time a paged cache beside a dense tensor."},
               {"--pin", "", "Instead, time pinning a file's mapping beside mlock."},
               {"--rdma", "", "Instead, time a get by RDMA beside a bare libfabric read."},
               {"--size", "SIZE", "The largest message of one of those modes."},
               {"--rounds", "N",
                fmt::format("Rounds after the warm-up. Default: {}.", kDefaultRounds)}},
          .run = RunBench};
}

const cli::Registration kBenchRegistration(BenchCommand);

}  // namespace
}  // namespace tensorferry::diagnostics::bench
