#pragma once

#include <bitset>
#include <chrono>

#include "base/clock.h"
#include "memory/arena/segment.h"

namespace tensorferry::memory {

using TierSet = std::bitset<3>;  // By Tier.

// Keeps a large request from starving while smaller ones take each bit of room that comes free. A
// waiter that has been overtaken gets priority for a period, during which nobody else is served
// from its tiers.
//
// A plain queue would stop everyone behind a request that waits for a stalled reader. So priority
// ends once the overtakers' slots are freed, or else when the period runs out, which doubles that
// waiter's next period. Nobody then gets priority for as long as this one lasted. Not thread-safe.
class StarvationGuard {
 public:
  static constexpr Duration kStarvedAfter = std::chrono::milliseconds(100);

  struct Waiter {
    TierSet tiers;
    base::Time since;  // Its arrival, or when it last lost priority.
    Duration period = kStarvedAfter;
  };

  bool Blocks(const Waiter& waiter, Tier tier, base::Time now) const;

  // Notes that `waiter` found no room, while the youngest live slot dates from `youngest`. Returns
  // whether it lost priority.
  bool Refused(Waiter& waiter, base::Time youngest, base::Time now);

  // Must be called before `waiter` goes. Returns whether it lost priority.
  bool Leave(const Waiter& waiter);

 private:
  const Waiter* holder_ = nullptr;
  base::Time began_;
  base::Time next_priority_at_ = base::Time::min();
};

}  // namespace tensorferry::memory
