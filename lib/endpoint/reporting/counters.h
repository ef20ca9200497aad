#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "metrics/snapshot.h"
#include "tensorferry/error.h"

namespace tensorferry::internal {

// What the endpoint itself counts. The endpoint's lock guards all but the errors.
struct Counters {
  struct OfPath {
    std::uint64_t sent_bytes = 0;
    std::uint64_t received_bytes = 0;
    metrics::Histogram transfers;
  };

  OfPath& of(Path path) { return paths[static_cast<std::size_t>(path)]; }
  void Count(const Error& error) { ++errors[static_cast<std::size_t>(error.code())]; }

  std::array<OfPath, 3> paths;
  metrics::Labelled fallbacks = {{"remote", 0},
                                 {"handoff_failed", 0},
                                 {"forbidden", 0},
                                 {"segment_refused", 0},
                                 {"two_way", 0}};
  Duration waited_for_credit{0};
  std::array<std::atomic<std::uint64_t>, static_cast<std::size_t>(ErrorCode::kDevice) + 1> errors{};
};

}  // namespace tensorferry::internal
