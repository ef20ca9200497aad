#include "memory/starvation_guard.h"

namespace tensorferry::memory {

bool StarvationGuard::Bars(const Waiter& waiter, Tier tier, base::Time now) const {
  return holder_ != nullptr && holder_ != &waiter &&
         holder_->tiers[static_cast<std::size_t>(tier)] && now < began_ + holder_->turn;
}

bool StarvationGuard::Refused(Waiter& waiter, base::Time youngest, base::Time now) {
  const bool overtaken = youngest > waiter.since;
  if (holder_ == nullptr && overtaken && now >= waiter.since + kPatience && now >= next_turn_) {
    holder_ = &waiter;
    began_ = now;
  }
  if (holder_ != &waiter || (overtaken && now < began_ + waiter.turn)) return false;
  if (overtaken) waiter.turn *= 2;
  waiter.since = now;
  next_turn_ = now + (now - began_);
  holder_ = nullptr;
  return true;
}

bool StarvationGuard::Leave(const Waiter& waiter) {
  if (holder_ != &waiter) return false;
  holder_ = nullptr;
  return true;
}

}  // namespace tensorferry::memory
