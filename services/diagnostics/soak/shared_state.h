#pragma once

#include <fmt/core.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>

namespace tensorferry::diagnostics::soak {

inline constexpr std::size_t kMaxProcesses = 16;
inline constexpr std::size_t kStreams = 2;  // From each process to each.
inline constexpr const char* kProcessCommand = "soak-player";

// The metrics that a process publishes, which are also columns of the time series.
inline constexpr std::array kMetrics = {"arena_segments",
                                        "arena_mapped_bytes",
                                        "arena_used_bytes",
                                        "arena_largest_free_block_bytes",
                                        "pinned_bytes",
                                        "spills_total",
                                        "backpressure_seconds_total",
                                        "arena_live_slots",
                                        "inbox_messages",
                                        "tickets",
                                        "tracked_requests"};
// The metrics from here on must be 0 once the traffic has stopped.
inline constexpr std::size_t kFirstLeakMetric = 7;

using Counter = std::atomic<std::uint64_t>;

// The last serial of one stream, and the start time of its sender.
struct LastSerial {
  Counter started;
  Counter serial;

  void Set(std::uint64_t sender_started, std::uint64_t last) {
    started = sender_started;
    serial = last;
  }
};
using LastSerials =
    std::array<std::array<LastSerial, kStreams>, kMaxProcesses>;  // By the peer's rank.

// What one process publishes. The counts continue across its restarts.
struct ProcessState {
  Counter host;  // See LoopbackAddress.
  Counter port;
  Counter started;  // When this process became reachable, in microseconds on the clock.
  LastSerials sent;
  LastSerials seen;
  // Each thread counts its steps, so that a hang shows.
  Counter sender_steps;
  Counter receiver_steps;
  // The last SharedState::pause that this process has obeyed, and the last one that its published
  // figures reflect.
  Counter stopped_for;
  Counter reported_for;

  Counter messages;
  Counter rdma_messages;
  Counter verified_bytes;
  Counter gaps;
  Counter cancels;
  Counter interrupts;
  Counter errors;

  std::array<std::atomic<double>, kMetrics.size()> metrics;
  Counter resident_bytes;  // Anonymous memory, so not segments.
  Counter descriptors;     // Apart from segments'.
};

// Memory shared between the soak's controller and its processes. It starts as zeros, and is never
// locked, since any process may be stopped or killed at any moment.
struct SharedState {
  bool IsRemote(std::size_t rank) const { return rank + 1 == process_count; }

  Counter process_count;
  Counter max_bytes;
  Counter pause;  // 0 while traffic runs. Otherwise the number of the pause that is under way.
  std::array<ProcessState, kMaxProcesses> processes;
};

inline std::string ProcessName(std::size_t rank) { return "player-" + std::to_string(rank); }

// Each start of a process gets a host of its own. At an address that had been used before, it would
// be sent the gaps that its predecessor there is owed, from long ago. The process that stands for
// another node is in 127.2/16, and the rest in 127.1/16.
inline std::string LoopbackAddress(bool is_remote, std::uint64_t host, std::uint64_t port) {
  return fmt::format("tcp://127.{}.{}.{}:{}", is_remote ? 2 : 1, 1 + host / 254 % 254,
                     1 + host % 254, port);
}

}  // namespace tensorferry::diagnostics::soak
