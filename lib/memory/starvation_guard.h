#pragma once

#include <bitset>
#include <chrono>

#include "base/clock.h"
#include "memory/arena/segment.h"

namespace tensorferry::memory {

using TierSet = std::bitset<3>;  // By Tier.

// Keeps a large request from starving while smaller ones take each bit of room that comes free. A
// waiter that has been overtaken gets a turn, during which nobody else is served from its tiers.
//
// A plain queue would stop everyone behind a request that waits for a stalled reader. So a turn
// ends once the overtakers' slots are back, or else after a time, which doubles until it outlasts
// them; and others then get as long as it took. Not thread-safe.
class StarvationGuard {
 public:
  static constexpr Duration kPatience = std::chrono::milliseconds(100);

  struct Waiter {
    TierSet tiers;
    base::Time since;  // Its arrival, or the end of its last turn.
    Duration turn = kPatience;
  };

  bool Bars(const Waiter& waiter, Tier tier, base::Time now) const;

  // Notes that `waiter` found no room, while the youngest live slot dates from `youngest`. Returns
  // whether its turn ended.
  bool Refused(Waiter& waiter, base::Time youngest, base::Time now);

  // Must be called before `waiter` goes. Returns whether its turn ended.
  bool Leave(const Waiter& waiter);

 private:
  const Waiter* holder_ = nullptr;
  base::Time began_;
  base::Time next_turn_ = base::Time::min();
};

}  // namespace tensorferry::memory
