#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "endpoint/event_loop.h"
#include "metrics/snapshot.h"
#include "tensorferry/config.h"
#include "tensorferry/error.h"

namespace tensorferry::internal {

// What the endpoint itself counts.
struct Counters {
  struct OfPath {
    std::uint64_t sent_bytes = 0;
    std::uint64_t received_bytes = 0;
    metrics::Histogram transfers;
  };

  OfPath& of(Path path) TF_LOCKED { return paths[static_cast<std::size_t>(path)]; }
  void Count(ErrorCode code) { ++errors[static_cast<std::size_t>(code)]; }

  std::array<OfPath, kAllPaths.size()> paths TF_UNDER_LOCK;
  metrics::Labelled fallbacks TF_UNDER_LOCK = {{"overtaking", 0}, {"two_way", 0}};
  Duration waited_for_credit TF_UNDER_LOCK{0};
  std::array<std::atomic<std::uint64_t>, static_cast<std::size_t>(ErrorCode::kDevice) + 1> errors{};
};

}  // namespace tensorferry::internal
