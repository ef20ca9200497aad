#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "tensorferry/config.h"

namespace tensorferry::metrics {

// Counts of durations. Plain data: its owner locks it.
struct Histogram {
  static constexpr std::array kBoundsSeconds = {25e-6, 1e-4, 2.5e-4, 1e-3, 2.5e-3, 0.01,
                                                0.025, 0.1,  0.25,   1.0,  2.5,    10.0};
  void Observe(Duration duration);

  std::array<std::uint64_t, kBoundsSeconds.size() + 1> counts{};  // Not cumulative.
  double sum_seconds = 0;
};

// Values by the value of one label. Keys are raw text; rendering escapes them.
using Labelled = std::map<std::string, std::uint64_t>;

// Every metric of one endpoint at one moment. Each field is the metric of that name.
struct Snapshot {
  std::string endpoint;
  std::string group;

  std::uint64_t arena_limit_bytes = 0;
  std::uint64_t arena_mapped_bytes = 0;
  std::uint64_t arena_used_bytes = 0;
  std::uint64_t arena_largest_free_block_bytes = 0;
  double arena_fragmentation_ratio = 0;
  std::uint64_t arena_segments = 0;
  std::uint64_t arena_live_slots = 0;
  double oldest_slot_age_seconds = 0;

  Labelled pinned_bytes;  // owner
  std::uint64_t pinned_limit_bytes = 0;
  std::uint64_t mlocked_bytes = 0;
  std::uint64_t cuda_registered_bytes = 0;
  Labelled pin_failures_total;  // reason
  Labelled device_bytes_total;  // via
  std::uint64_t bounce_buffer_bytes = 0;
  std::uint64_t device_arena_mapped_bytes = 0;
  std::uint64_t device_arena_used_bytes = 0;

  Labelled spills_total;  // reason
  std::uint64_t spilled_bytes_total = 0;
  std::uint64_t spill_bytes = 0;
  std::uint64_t heap_bytes = 0;
  std::uint64_t retained_bytes = 0;
  std::uint64_t fork_copy_bytes = 0;

  Labelled sent_bytes_total;                          // path
  Labelled received_bytes_total;                      // path
  std::map<std::string, Histogram> transfer_seconds;  // path
  Labelled path_fallbacks_total;                      // reason

  std::uint64_t inbox_bytes = 0;
  std::uint64_t inbox_messages = 0;
  std::uint64_t tickets = 0;
  std::uint64_t ticket_descriptor_bytes = 0;
  std::uint64_t tracked_requests = 0;
  Labelled held_bytes;                    // peer
  Labelled peer_up;                       // peer
  Labelled channel_peers;                 // channel
  Labelled channel_received_bytes_total;  // channel
  double backpressure_seconds_total = 0;
  std::uint64_t expired_total = 0;
  std::uint64_t cancelled_total = 0;
  Labelled errors_total;  // code
  std::uint64_t dropped_log_lines_total = 0;
};

// Prometheus's text format.
std::string Render(const Snapshot& snapshot);
// Several endpoints as one valid scrape. Of those with the same name and group, the first counts.
std::string RenderAll(std::span<const Snapshot> snapshots);

// Each metric by its name without the prefix, summed over its labels. A histogram gives its sum
// under its own name, and NAME_sum and NAME_count.
std::map<std::string, double> Flatten(const Snapshot& snapshot);

}  // namespace tensorferry::metrics
