#include "memory/starvation_guard.h"

namespace tensorferry::memory {

bool StarvationGuard::Blocks(const Waiter& waiter, Tier tier, base::Time now) const {
  return holder_ != nullptr && holder_ != &waiter &&
         holder_->tiers[static_cast<std::size_t>(tier)] && now < began_ + holder_->period;
}

bool StarvationGuard::Refused(Waiter& waiter, base::Time youngest, base::Time now) {
  const bool overtaken = youngest > waiter.since;
  if (holder_ == nullptr && overtaken && now >= waiter.since + kStarvedAfter &&
      now >= next_priority_at_) {
    holder_ = &waiter;
    began_ = now;
  }
  if (holder_ != &waiter || (overtaken && now < began_ + waiter.period)) return false;
  if (overtaken) waiter.period *= 2;
  waiter.since = now;
  next_priority_at_ = now + (now - began_);
  holder_ = nullptr;
  return true;
}

bool StarvationGuard::Leave(const Waiter& waiter) {
  if (holder_ != &waiter) return false;
  holder_ = nullptr;
  return true;
}

}  // namespace tensorferry::memory
