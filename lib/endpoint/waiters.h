#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "protocol/messages.h"
#include "protocol/topic.h"

namespace tensorferry::internal {

using protocol::Topic;

// A thread or a task that waits for one topic.
class Waiter {
 public:
  Waiter() = default;
  virtual ~Waiter() = default;
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;

 private:
  friend class Waiters;

  // Called under the endpoint's lock, after it has left the table. It must be quick.
  virtual void OnWake() noexcept = 0;

  Waiter** link_ = nullptr;  // What points to it, while it is in the table.
  Waiter* next_ = nullptr;
  Topic::Kind kind_{};
  std::uint64_t hash_ = 0;
};

// Those who wait on one endpoint, by topic. Waking costs the same however many wait for something
// else. It needs the endpoint's lock.
class Waiters {
 public:
  // It is woken once, and must be woken or removed before it is destroyed.
  void Add(Waiter& waiter, const Topic& topic);
  void Remove(Waiter& waiter);
  // Calls `watcher` once, at the next Wake of any topic.
  void Watch(std::function<void()> watcher) { watchers_.push_back(std::move(watcher)); }

  void Wake(const Topic& topic) {
    if (!watchers_.empty()) CallWatchers();
    if (count(topic.kind) != 0) WakeMatches(topic);
  }
  // Wakes the receives that may want it.
  void WakeReceivers(const protocol::InboundMessage& message);

  std::uint64_t woken() const { return woken_; }  // Counts the waiters ever woken.

 private:
  static constexpr std::size_t kBuckets = 1024;

  std::size_t& count(Topic::Kind kind) { return counts_[static_cast<std::size_t>(kind)]; }
  void CallWatchers();
  void WakeMatches(const Topic& topic);

  std::array<Waiter*, kBuckets> buckets_{};
  // kEverything counts them all.
  std::array<std::size_t, static_cast<std::size_t>(Topic::Kind::kEverything) + 1> counts_{};
  std::vector<std::function<void()>> watchers_;
  std::uint64_t woken_ = 0;
};

}  // namespace tensorferry::internal
