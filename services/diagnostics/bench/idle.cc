#include "diagnostics/bench/idle.h"

#include <cstdlib>
#include <thread>

#include "cli/command.h"
#include "diagnostics/common/helpers.h"
#include "diagnostics/common/subprocess.h"
#include "tensorferry/endpoint.h"

namespace tensorferry::diagnostics::bench {
namespace {

constexpr const char* kIdler = "bench-idle";
constexpr int kSamples = 5;
// For the endpoint's threads to do what they do unasked.
constexpr Duration kSettleTime = std::chrono::milliseconds(100);

int Idle(const cli::Invocation& invocation) {
  const ControlSocket parent = ControlSocket::ToParent();
  const base::Time start = base::Clock::now();
  const Endpoint endpoint({}, invocation.config);
  const Duration took = base::Clock::now() - start;
  std::this_thread::sleep_for(kSettleTime);
  parent.Write(took.count(), StatusBytes("VmRSS") - StatusBytes("RssShmem"));
  return EXIT_SUCCESS;
}

cli::Command IdleCommand() {
  return {.name = kIdler,
          .summary = "The benchmark's idle endpoint",
          .examples = {"tensorferry bench"},
          .kind = cli::Kind::kSubprocess,
          .run = Idle};
}

const cli::Registration kIdleRegistration(IdleCommand);

}  // namespace

IdleCost MeasureIdle(const Config& config) {
  IdleCost cost;
  for (int i = 0; i < kSamples; ++i) {
    Subprocess worker(kIdler, config);
    std::int64_t nanoseconds = 0;
    worker.Read(nanoseconds, cost.resident_bytes.emplace_back());
    cost.start.emplace_back(nanoseconds);
    worker.Finish();
  }
  return cost;
}

}  // namespace tensorferry::diagnostics::bench
