#include <fcntl.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <thread>

#include "base/text.h"
#include "cli/command.h"
#include "cli/stop.h"
#include "cli/terminal.h"
#include "config/units.h"
#include "diagnostics/soak/controller.h"
#include "diagnostics/soak/traffic.h"

namespace tensorferry::diagnostics::soak {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// What the first process may gain between its two pauses. Who has dialled whom varies, and so does
// what malloc keeps.
constexpr std::uint64_t kDescriptorSlackPerProcess = 4;
constexpr std::uint64_t kResidentSlack = 16 * kMiB;
constexpr Duration kIdle = seconds(3);
// A lost peer's address is dialled for a minute, and a dial holds descriptors.
constexpr Duration kDialsEnd = seconds(70);

// A row for each process, each second.
class TimeSeries {
 public:
  explicit TimeSeries(std::string path)
      : path_(std::move(path)), file_(io::Fd::Open([&] {
          return ::open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
        })) {
    cli::Require(static_cast<bool>(file_), "write", path_);
    std::string header = "seconds,player,messages,resident_bytes,descriptors";
    for (const char* metric : kMetrics) header += fmt::format(",{}", metric);
    Write(header);
  }

  void Sample(const SharedState& shared) {
    const Duration elapsed = base::Clock::now() - start_;
    if (elapsed < next_) return;
    next_ = std::chrono::floor<seconds>(elapsed) + seconds(1);
    for (std::size_t i = 0; i < shared.process_count; ++i) {
      const ProcessState& state = shared.processes[i];
      std::string row =
          fmt::format("{:.0f},{},{},{},{}", base::Seconds(elapsed), i, state.messages.load(),
                      state.resident_bytes.load(), state.descriptors.load());
      for (const auto& value : state.metrics) row += fmt::format(",{}", value.load());
      Write(row);
    }
  }

 private:
  void Write(const std::string& row) const {
    const std::string line = row + '\n';
    cli::WriteAll(file_, std::as_bytes(std::span(line)), path_);
  }

  std::string path_;
  io::Fd file_;
  base::Time start_ = base::Clock::now();
  Duration next_{0};
};

template <typename Value>
Value Option(const cli::Invocation& invocation, const std::string& name,
             Value (*parse)(std::string_view), Value fallback) {
  try {
    return invocation.Has(name) ? parse(invocation.Get(name)) : fallback;
  } catch (const ConfigError& error) {
    throw cli::UsageError(fmt::format("{}: {}", name, error.what()));
  }
}

// Short lifetimes and a small arena, so that every limit is met again and again.
Config SoakConfig(const Config& given, std::uint64_t process_count, std::uint64_t max_bytes) {
  Config config = PrivateConfig(given, "soak");
  config.log_level = given.log_level.value_or(LogLevel::kError);
  config.peer_timeout = config.send_timeout = seconds(2);
  config.ttl = config.arena_idle = kIdle;
  config.inbox_max = std::min(config.inbox_max, max_bytes);
  struct statvfs shm {};
  if (!config.arena_max && ::statvfs(config.shm_dir.c_str(), &shm) == 0) {
    const std::uint64_t share =
        shm.f_blocks == 0 ? kGiB : shm.f_blocks * shm.f_frsize / (2 * process_count);
    config.arena_max = std::max(kMiB, std::min(max_bytes + max_bytes / 8, share));
  }
  return config;
}

void PrintTotals(const Controller& controller) {
  const auto total = [&](Counter ProcessState::*counter) {
    std::uint64_t sum = 0;
    for (const ProcessState& state : controller.shared().processes) sum += state.*counter;
    return sum;
  };
  const std::uint64_t by_rdma = total(&ProcessState::rdma_messages);
  cli::Print("{} messages{}, {} verified", total(&ProcessState::messages),
             by_rdma > 0 ? fmt::format(" ({} by rdma)", by_rdma) : "",
             base::FormatBytes(total(&ProcessState::verified_bytes)));
  cli::Print(
      "{} kills, {} stops, {} cut connections, {} cancels, {} interrupts; {} gaps and {} errors in "
      "all were reported",
      controller.kills(), controller.stops(), controller.cuts(), total(&ProcessState::cancels),
      total(&ProcessState::interrupts), total(&ProcessState::gaps), total(&ProcessState::errors));
  if (total(&ProcessState::messages) == 0) throw Violation("no message arrived");
}

int RunSoak(const cli::Invocation& invocation) {
  const Duration duration =
      Option<Duration>(invocation, "--duration", config::ParseDuration, seconds(60));
  const Duration interval =
      Option<Duration>(invocation, "--fault-interval", config::ParseDuration, seconds(3));
  const std::uint64_t max_bytes = Option(invocation, "--max-size", config::ParseSize, 256 * kMiB);
  const std::uint64_t process_count = invocation.Count("--players").value_or(4);
  if (process_count < 3 || process_count > kMaxProcesses)
    throw cli::UsageError(fmt::format("--players: expected 3 to {}", kMaxProcesses));
  if (max_bytes < kKiB) throw cli::UsageError("--max-size: expected at least 1KiB");

  TimeSeries series(invocation.Has("--out") ? invocation.Get("--out") : "soak.csv");
  Controller controller(SoakConfig(invocation.config, process_count, max_bytes), process_count,
                        max_bytes, invocation.Has("--netns") ? invocation.Get("--netns") : "");
  const auto watch_until = [&](const std::function<bool()>& done) {
    do {
      std::this_thread::sleep_for(milliseconds(10));
      cli::ThrowIfStopRequested();
      controller.Watch();
      series.Sample(controller.shared());
    } while (!done());
  };
  const auto run_then_pause = [&](Duration length, bool stop_first) {
    const cli::ProgressBar bar;
    const base::Time start = base::Clock::now();
    controller.EndPause();
    // However short the run, some process is lost to the others and then returns.
    if (stop_first) controller.StopFirstProcess();
    watch_until([&] { return !controller.IsFirstProcessStopped(); });
    for (base::Time now = start; now - start < length; now = base::Clock::now()) {
      bar.Draw(base::Seconds(now - start) / base::Seconds(length), "soaking");
      watch_until([&] {
        return base::Clock::now() - now >= interval || base::Clock::now() - start >= length;
      });
      controller.InjectFault();
    }
    controller.BeginPause();
    watch_until([&] { return controller.IsQuiescent(); });
    if (invocation.config.Allows(Path::kRdma)) {  // Its ports close once they have been idle.
      const base::Time closed = base::Clock::now() + kIdle + seconds(1);
      watch_until([&] { return base::Clock::now() >= closed; });
    }
    return controller.FirstProcessFootprint();
  };

  const Controller::Footprint before = run_then_pause(duration / 10, false);
  Controller::Footprint after = run_then_pause(duration - duration / 10, true);
  const std::uint64_t most_descriptors =
      before.descriptors + kDescriptorSlackPerProcess * process_count;
  watch_until([&, dials_end = base::Clock::now() + kDialsEnd] {
    after = controller.FirstProcessFootprint();
    return after.descriptors <= most_descriptors || base::Clock::now() >= dials_end;
  });
  controller.Finish();
  PrintTotals(controller);
  cli::Print(
      "The player that was never killed, at rest after a tenth and at the end: {} and {} resident, "
      "{} and {} descriptors",
      base::FormatBytes(before.resident_bytes), base::FormatBytes(after.resident_bytes),
      before.descriptors, after.descriptors);
  if (after.resident_bytes > before.resident_bytes + kResidentSlack)
    throw Violation("a leak: resident memory grew");
  if (after.descriptors > most_descriptors) throw Violation("a leak: descriptors grew");
  cli::PrintLine("Passed: no wrong byte, no silent gap, no hang, and no slot held.");
  return EXIT_SUCCESS;
}

cli::Command SoakCommand() {
  return {
      .name = "soak",
      .summary = "Run mixed traffic under kills and stops, and check every byte and for leaks",
      .examples = {"tensorferry soak --duration 30m --out soak.csv"},
      .parameters = {{"--duration", "DURATION", "Of the traffic. Default: 60s."},
                     {"--out", "FILE", "Where the time series goes, as CSV. Default: soak.csv."},
                     {"--players", "N", "Processes. Default: 4."},
                     {"--max-size", "SIZE", "Of a message. Default: 256MiB."},
                     {"--netns", "FILE",
                      "A network namespace for the player that stands for another node."},
                     {"--fault-interval", "DURATION",
                      "Between a kill or stop and the next. Default: 3s."}},
      .run = RunSoak};
}

const cli::Registration kSoakRegistration(SoakCommand);

}  // namespace
}  // namespace tensorferry::diagnostics::soak
