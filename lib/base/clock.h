#pragma once

#include <algorithm>
#include <chrono>

#include "tensorferry/config.h"

namespace tensorferry::base {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

inline constexpr Time kNever = Time::max();

// `now + wait`, where a very long wait is kNever and a negative one is no wait.
inline Time After(Time now, Duration wait) {
  constexpr Duration kForever = std::chrono::hours(24 * 365 * 50);
  return wait >= kForever ? kNever : now + std::max(wait, Duration::zero());
}

inline double Seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace tensorferry::base
