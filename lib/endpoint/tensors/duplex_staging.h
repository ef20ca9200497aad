#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>

#include "base/mutex.h"
#include "memory/staging.h"
#include "tensorferry/config.h"

namespace tensorferry::internal {

// The same slot, which now holds `lease` too.
std::shared_ptr<memory::Slot> WithLease(std::shared_ptr<memory::Slot> slot,
                                        std::shared_ptr<void> lease);

// Shares one arena between the messages that go to other nodes and those that come from them.
//
// With `on_full: wait`, two nodes that each fill their arena with a message for the other would
// wait for ever: neither has room to take the other's. So a message that lacks room only because of
// the opposite direction goes to the heap or a file instead, one at a time. Thread-safe.
class DuplexStaging {
 public:
  // `on_overflow` is called for each such message, with no lock held.
  DuplexStaging(const Config& config, memory::Staging& staging, std::function<void()> on_overflow);

  // As Staging::Reserve.
  std::shared_ptr<memory::Slot> ReserveOutgoing(const memory::Request& request);
  std::shared_ptr<memory::Slot> ReserveIncoming(const memory::Request& request);
  // For a message that passes one that waits for the arena. It throws rather than wait.
  std::shared_ptr<memory::Slot> ReserveOnHeap(std::uint64_t bytes) {
    return staging_.Reserve({bytes, {.arena = false, .spill = false}, base::Clock::now()});
  }

  // Whether the arena may be the only place for a large message, so that others must not take it.
  bool gives_room_in_order() const { return gives_room_in_order_; }

  // Counts the bytes of the arena that wait for a peer to fetch them.
  void AddUnfetched(std::int64_t bytes) { counts_->in_arena[kOutgoing] += bytes; }

  // From now on, incoming messages take at most half of the arena, or one message. For an endpoint
  // that must send before it can let go of what it has received.
  void KeepRoomForSends() { keeps_room_ = true; }

 private:
  enum Direction : std::uint8_t { kOutgoing, kIncoming };
  // Slots can outlive the endpoint.
  struct Counts {
    std::array<std::atomic<std::uint64_t>, 2> in_arena{};
    std::array<std::atomic<std::uint64_t>, 2> overflowed{};  // 0 or 1 messages.
    base::Mutex mutex;
    std::condition_variable share_returned;
    std::uint64_t incoming_share TF_GUARDED_BY(mutex) = 0;
  };

  std::shared_ptr<memory::Slot> Reserve(const memory::Request& request, Direction direction);
  std::shared_ptr<memory::Slot> TryOverflow(const memory::Request& request, Direction direction);
  std::shared_ptr<void> AwaitIncomingShare(const memory::Request& request);
  // Takes `amount` off `count` when the last copy of the result goes.
  std::shared_ptr<void> Lease(std::atomic<std::uint64_t>& count, std::uint64_t amount) const;

  const bool waits_when_full_;
  const bool gives_room_in_order_;
  memory::Staging& staging_;
  const std::function<void()> on_overflow_;
  std::atomic<bool> keeps_room_{false};
  const std::shared_ptr<Counts> counts_ = std::make_shared<Counts>();
};

}  // namespace tensorferry::internal
