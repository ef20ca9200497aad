#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>

namespace tensorferry::soak {

inline constexpr std::size_t kMaxPlayers = 16;
inline constexpr std::size_t kStreams = 2;  // From each player to each.
inline constexpr const char* kPlayerCommand = "soak-player";

// The metrics that a player publishes, which are also columns of the time series.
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
inline constexpr std::size_t kFirstMetricAtRest = 7;

using Counter = std::atomic<std::uint64_t>;

// The last serial of one stream, and the `born` of its sender.
struct Mark {
  Counter born;
  Counter serial;

  void Set(std::uint64_t sender_born, std::uint64_t last) {
    born = sender_born;
    serial = last;
  }
};
using Marks = std::array<std::array<Mark, kStreams>, kMaxPlayers>;  // By the other's seat.

// What one player shows. The counts go on across its restarts.
struct Seat {
  Counter port;
  Counter born;  // Microseconds on the clock, once this process could be reached.
  Marks sent;
  Marks seen;
  // Each thread counts its turns, so that a hang shows.
  Counter sender_turns;
  Counter receiver_turns;
  // The last Board::rest for which this player had stopped, and the last that its figures follow.
  Counter stopped_for;
  Counter reported_for;

  Counter messages;
  Counter verified_bytes;
  Counter gaps;
  Counter cancels;
  Counter interrupts;
  Counter errors;

  std::array<std::atomic<double>, kMetrics.size()> metrics;
  Counter resident_bytes;  // Anonymous memory, so not segments.
  Counter descriptors;     // Apart from segments'.
};

// Memory shared between the soak's supervisor and its players. It starts as zeros, and is never
// locked, since any player may be stopped or killed at any moment.
struct Board {
  Counter players;
  Counter max_bytes;
  Counter rest;  // 0: play. Otherwise stop, let go of everything, and report under this number.
  std::array<Seat, kMaxPlayers> seats;
};

inline std::string PlayerName(std::size_t seat) { return "player-" + std::to_string(seat); }

}  // namespace tensorferry::soak
