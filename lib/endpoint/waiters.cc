#include "endpoint/waiters.h"

#include <string_view>
#include <utility>

namespace tensorferry::internal {
namespace {

// Two topics with the same hash only wake each other's waiters in vain.
std::uint64_t HashOf(const Topic& topic) {
  const std::uint64_t of_name = topic.name.empty() ? 0 : std::hash<std::string_view>()(topic.name);
  return of_name + topic.number + static_cast<std::uint64_t>(topic.kind);
}

}  // namespace

void Waiters::Add(Waiter& waiter, const Topic& topic) {
  Remove(waiter);
  waiter.kind_ = topic.kind;
  waiter.hash_ = HashOf(topic);
  waiter.link_ = &buckets_[waiter.hash_ % kBuckets];
  waiter.next_ = std::exchange(*waiter.link_, &waiter);
  if (waiter.next_ != nullptr) waiter.next_->link_ = &waiter.next_;
  ++count(topic.kind);
  ++count(Topic::Kind::kEverything);
}

void Waiters::Remove(Waiter& waiter) {
  if (waiter.link_ == nullptr) return;
  if (waiter.next_ != nullptr) waiter.next_->link_ = waiter.link_;
  *std::exchange(waiter.link_, nullptr) = waiter.next_;
  --count(waiter.kind_);
  --count(Topic::Kind::kEverything);
}

void Waiters::CallWatchers() {
  for (const auto& watcher : std::exchange(watchers_, {})) watcher();
}

void Waiters::WakeMatches(const Topic& topic) {
  const bool wakes_all = topic.kind == Topic::Kind::kEverything;
  const std::uint64_t hash = HashOf(topic);
  const auto wake = [&](Waiter* newest) {
    // A bucket has the newest first, and tasks that wait for the same should run oldest first.
    Waiter* oldest = nullptr;
    while (newest != nullptr) {
      Waiter& waiter = *std::exchange(newest, newest->next_);
      if (!wakes_all && (waiter.hash_ != hash || waiter.kind_ != topic.kind)) continue;
      Remove(waiter);
      waiter.next_ = std::exchange(oldest, &waiter);
    }
    for (; oldest != nullptr; ++woken_) std::exchange(oldest, oldest->next_)->OnWake();
  };
  if (!wakes_all) return wake(buckets_[hash % kBuckets]);
  for (Waiter* const first : buckets_) wake(first);
}

void Waiters::WakeReceivers(const protocol::InboundMessage& message) {
  Wake({Topic::Kind::kMessage});
  if (count(Topic::Kind::kEverything) == 0) return;
  Wake({Topic::Kind::kRequest, message.header->request_id});
  Wake({Topic::Kind::kKey, message.header->key});
  Wake({Topic::Kind::kSender, message.sender->name});
}

}  // namespace tensorferry::internal
