// The soak's worker process.

#include "soak/player.h"

#include <fcntl.h>
#include <malloc.h>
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
#include "cli/trial.h"
#include "cli/worker.h"

namespace tensorferry::soak {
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

void Report(const Endpoint& endpoint, Seat& seat) {
  const std::uint64_t rest = seat.stopped_for;
  if (rest != 0) ::malloc_trim(0);
  const auto stats = endpoint.stats();
  for (std::size_t i = 0; i < kMetrics.size(); ++i) seat.metrics[i] = stats.at(kMetrics[i]);
  seat.resident_bytes = cli::StatusBytes("RssAnon");
  seat.descriptors = CountDescriptors();
  seat.reported_for = rest;
}

std::jthread Repeat(Seat& seat, Counter& turns, std::function<void()> turn) {
  return std::jthread([&seat, &turns, turn = std::move(turn)](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++turns) {
      try {
        // As Ctrl-C does in Python, this ends some of the waits and copies that take over 50 ms.
        const base::Interrupt interrupt([&seat] {
          const bool now = base::RandomId() % 8 == 0;
          seat.interrupts += now ? 1 : 0;
          return now;
        });
        turn();
      } catch (const std::exception& error) {
        const auto* ours = dynamic_cast<const Error*>(&error);
        if (ours == nullptr || ours->code() == ErrorCode::kCorrupt ||
            ours->code() == ErrorCode::kInvalidArgument) {
          cli::Complain("{}", error.what());
          std::_Exit(EXIT_FAILURE);
        }
        ++seat.errors;
      }
    }
  });
}

int Play(const cli::Invocation& invocation) {
  const cli::Channel parent = cli::Channel::ToParent();
  // Left to adapt, malloc keeps up to 64 MiB of freed memory for each thread, which hides a leak.
  ::mallopt(M_MMAP_THRESHOLD, 2 * kMiB);  // NOLINT(concurrency-mt-unsafe): there is one thread.
  ::mallopt(M_TRIM_THRESHOLD, 2 * kMiB);  // NOLINT(concurrency-mt-unsafe)
  const std::string& path = invocation.Get("BOARD");
  const cli::Mapping shared(cli::OpenFile(path, O_RDWR), sizeof(Board), PROT_READ | PROT_WRITE,
                            path);
  Board& board = *reinterpret_cast<Board*>(shared.bytes().data());
  const std::size_t index = std::stoul(invocation.Get("SEAT"));
  Seat& seat = board.seats.at(index);

  Endpoint endpoint(PlayerName(index), invocation.config);
  const std::string& address = endpoint.address();
  if (!invocation.config.listen.empty())
    seat.port = std::stoul(address.substr(address.rfind(':') + 1));
  seat.born = base::Clock::now().time_since_epoch() / std::chrono::microseconds(1);
  Sender sender(endpoint, board, index);
  Receiver receiver(endpoint, board, index);
  const std::jthread sending = Repeat(seat, seat.sender_turns, [&] {
    const std::uint64_t rest = board.rest;
    if (rest != 0) sender.Rest(rest);
    seat.stopped_for = rest;
    rest != 0 ? std::this_thread::sleep_for(kReportInterval) : sender.Turn();
  });
  const std::jthread receiving =
      Repeat(seat, seat.receiver_turns, [&] { receiver.Turn(board.rest != 0); });

  while (!parent.closed()) {
    Report(endpoint, seat);
    try {
      endpoint.Flush(Duration::zero());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kTimeout) ++seat.errors;
    }
    std::this_thread::sleep_for(kReportInterval);
  }
  return EXIT_SUCCESS;
}

cli::Command PlayerCommand() {
  return {.name = kPlayerCommand,
          .summary = "One of the soak's processes",
          .examples = {"tensorferry soak"},
          .parameters = {{"BOARD", "", "The shared memory.", cli::Arity::kRequired},
                         {"SEAT", "", "Its place there.", cli::Arity::kRequired}},
          .kind = cli::Kind::kWorker,
          .run = Play};
}

const cli::Registration kPlayerRegistration(PlayerCommand);

}  // namespace
}  // namespace tensorferry::soak
