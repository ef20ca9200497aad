#include "protocol/session/credit.h"

#include <algorithm>

#include "protocol/limits.h"

namespace tensorferry::protocol {
namespace {

bool Fits(std::uint64_t used, std::uint64_t cost, std::uint64_t limit) {
  return used <= limit && cost <= limit - used;
}

}  // namespace

Credit::SizeClass Credit::ClassOf(std::uint64_t cost) const {
  if (cost > std::min(reserve_, kMediumMessageBytes)) return kLarge;
  return cost > kSmallMessageBytes ? kMedium : kSmall;
}

void Credit::Add(Amount& amount, std::uint64_t cost) const {
  amount.by_class[ClassOf(cost)] += cost;
  ++amount.messages;
}

void Credit::Refund(std::uint64_t cost) {
  taken_.by_class[ClassOf(cost)] -= cost;
  --taken_.messages;
}

Credit::Amount Credit::waiting() const {
  Amount waiting{.messages = taken_.messages - freed_.messages};
  for (const SizeClass size : {kSmall, kMedium, kLarge})
    waiting.by_class[size] = taken_.by_class[size] - freed_.by_class[size];
  return waiting;
}

bool Credit::HasReserveFor(const Amount& waiting, std::uint64_t cost) const {
  const SizeClass size = ClassOf(cost);
  return size != kLarge && Fits(waiting.by_class[size], cost, reserve_);
}

bool Credit::FitsReserve(std::uint64_t cost) const {
  const Amount now = waiting();
  return now.messages < kMaxWaitingMessages / 2 && HasReserveFor(now, cost);
}

bool Credit::Admits(std::uint64_t cost) const {
  if (waiting_messages() >= kMaxWaitingMessages) return false;
  if (Fits(taken_.bytes() - freed_.bytes(), cost, limit_)) return true;
  const Amount now = waiting();
  std::uint64_t counted = now.bytes();
  for (std::size_t smaller = 0; smaller < ClassOf(cost); ++smaller)
    counted -= std::min(now.by_class[smaller], reserve_);
  return counted == 0 || Fits(counted, cost, limit_) || HasReserveFor(now, cost);
}

bool Credit::Tolerates(std::uint64_t cost) const {
  const std::uint64_t with_reserves = std::max(limit_, limit_ + 2 * reserve_);  // It may overflow.
  return Admits(cost) ||
         (waiting_messages() < kMaxWaitingMessages && Fits(waiting().bytes(), cost, with_reserves));
}

bool Credit::Update(const Amount& freed) {
  if (freed.messages <= freed_.messages || freed.messages > taken_.messages) return false;
  for (const SizeClass size : {kSmall, kMedium, kLarge}) {
    const std::uint64_t bytes = freed.by_class[size];
    if (bytes < freed_.by_class[size] || bytes > taken_.by_class[size]) return false;
  }
  freed_ = freed;
  return true;
}

}  // namespace tensorferry::protocol
