#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>

#include "base/clock.h"
#include "base/hot_path.h"
#include "base/text.h"
#include "tensorferry/error.h"
#include "tensorferry/message.h"

namespace tensorferry::internal {

enum class Phase : std::uint8_t {
  kOpen,
  kFlushing,  // No new calls, but sends that were accepted go on.
  kStopping,
  kClosed,
};

// Who an endpoint is, its settings, and how far it has got with closing. It needs no lock.
struct EndpointState {
  // Throws Closed if the endpoint is past `latest`.
  void RequirePhase(Phase latest = Phase::kOpen) const {
    if (phase > latest) RefuseAsClosed();
  }
  [[noreturn]] TF_RARE_PATH void RefuseAsClosed() const {
    throw Closed(fmt::format("the endpoint {} is closed", base::Quote(self.name)));
  }

  base::Time Deadline(std::optional<Duration> timeout) const {
    return base::After(base::Clock::now(), timeout.value_or(config.send_timeout));
  }

  // Throws InvalidArgument unless it is more than 0.
  Duration Ttl(std::optional<Duration> given) const {
    const Duration ttl = given.value_or(config.ttl);
    if (ttl > Duration::zero()) return ttl;
    throw InvalidArgument(
        fmt::format("a ttl must be more than 0, and this is {}", base::FormatDuration(ttl)));
  }

  // How much meta and tables the tickets may hold, and so may the sends that wait to be staged.
  std::uint64_t descriptor_limit() const { return std::max(config.heap_max, 32 * kMiB); }

  const Config& config;
  const Peer self;
  std::atomic<Phase> phase{Phase::kOpen};
};

}  // namespace tensorferry::internal
