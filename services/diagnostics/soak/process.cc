// The hidden command that each of the soak's processes runs.

#include "diagnostics/soak/traffic.h"

#include <fcntl.h>
#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <thread>

#include "base/interrupt.h"
#include "base/random.h"
#include "cli/command.h"
#include "cli/system.h"
#include "cli/terminal.h"
#include "diagnostics/common/helpers.h"
#include "diagnostics/common/subprocess.h"

namespace tensorferry::diagnostics::soak {
namespace {

constexpr Duration kReportInterval = std::chrono::milliseconds(100);

std::uint64_t CountDescriptors() {
  std::uint64_t count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    count += entry.is_regular_file(closed) ? 0 : 1;
  }
  return count;
}

void Report(const Endpoint& endpoint, ProcessState& state) {
  const std::uint64_t pause = state.stopped_for;
  if (pause != 0) ::malloc_trim(0);
  const auto stats = endpoint.stats();
  for (std::size_t i = 0; i < kMetrics.size(); ++i) state.metrics[i] = stats.at(kMetrics[i]);
  state.resident_bytes = StatusBytes("RssAnon");
  state.descriptors = CountDescriptors();
  state.reported_for = pause;
}

std::jthread Repeat(ProcessState& state, Counter& steps, std::function<void()> step) {
  return std::jthread([&state, &steps, step = std::move(step)](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++steps) {
      try {
        // As Ctrl-C does in Python, this ends some of the waits and copies that take over 50 ms.
        const base::Interrupt interrupt([&state] {
          const bool now = base::RandomId() % 8 == 0;
          state.interrupts += now ? 1 : 0;
          return now;
        });
        step();
      } catch (const std::exception& error) {
        const auto* ours = dynamic_cast<const Error*>(&error);
        if (ours == nullptr || ours->code() == ErrorCode::kCorrupt ||
            ours->code() == ErrorCode::kInvalidArgument) {
          cli::Complain("{}", error.what());
          std::_Exit(EXIT_FAILURE);
        }
        ++state.errors;
      }
    }
  });
}

int RunProcess(const cli::Invocation& invocation) {
  const ControlSocket parent = ControlSocket::ToParent();
  // Left to adapt, malloc keeps up to 64 MiB of freed memory for each thread, which hides a leak.
  ::mallopt(M_MMAP_THRESHOLD, 2 * kMiB);  // NOLINT(concurrency-mt-unsafe): there is one thread.
  ::mallopt(M_TRIM_THRESHOLD, 2 * kMiB);  // NOLINT(concurrency-mt-unsafe)
  const std::string& path = invocation.Get("MEMORY");
  const cli::Mapping mapping(cli::OpenFile(path, O_RDWR), sizeof(SharedState),
                             PROT_READ | PROT_WRITE, path);
  SharedState& shared = *reinterpret_cast<SharedState*>(mapping.bytes().data());
  const std::size_t rank = std::stoul(invocation.Get("RANK"));
  ProcessState& state = shared.processes.at(rank);

  if (invocation.Has("--netns")) {
    const std::string& file = invocation.Get("--netns");
    cli::Require(::setns(cli::OpenFile(file, O_RDONLY).get(), CLONE_NEWNET) == 0,
                 "enter the network namespace", file);
  }
  Endpoint endpoint(ProcessName(rank), invocation.config);
  const std::string& address = endpoint.address();
  state.port = std::stoul(address.substr(address.rfind(':') + 1));
  state.started = base::Clock::now().time_since_epoch() / std::chrono::microseconds(1);
  Sender sender(endpoint, shared, rank);
  Receiver receiver(endpoint, shared, rank);
  const std::jthread sending = Repeat(state, state.sender_steps, [&] {
    const std::uint64_t pause = shared.pause;
    if (pause != 0) sender.Pause(pause);
    state.stopped_for = pause;
    pause != 0 ? std::this_thread::sleep_for(kReportInterval) : sender.Step();
  });
  const std::jthread receiving =
      Repeat(state, state.receiver_steps, [&] { receiver.Step(shared.pause != 0); });

  while (!parent.closed()) {
    Report(endpoint, state);
    try {
      endpoint.Flush(Duration::zero());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kTimeout) ++state.errors;
    }
    std::this_thread::sleep_for(kReportInterval);
  }
  return EXIT_SUCCESS;
}

cli::Command ProcessCommand() {
  return {.name = kProcessCommand,
          .summary = "One of the soak's processes",
          .examples = {"tensorferry soak"},
          .parameters = {{"MEMORY", "", "The shared memory.", cli::Arity::kRequired},
                         {"RANK", "", "Its index among the processes.", cli::Arity::kRequired},
                         {"--netns", "FILE", "The network namespace to enter."}},
          .kind = cli::Kind::kSubprocess,
          .run = RunProcess};
}

const cli::Registration kProcessRegistration(ProcessCommand);

}  // namespace
}  // namespace tensorferry::diagnostics::soak
