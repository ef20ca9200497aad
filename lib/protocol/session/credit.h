#pragma once

#include <cstdint>

#include "protocol/limits.h"

namespace tensorferry::protocol {

// Credit between one sender and one receiver. Both keep one; the receiver's `freed` counts are
// copied to the sender's.
class Credit {
 public:
  struct Amount {
    std::uint64_t bytes = 0;
    std::uint64_t messages = 0;
  };

  // One message larger than `limit` passes when nothing else is waiting.
  bool Admits(std::uint64_t cost, std::uint64_t limit) const {
    const Amount now = waiting();
    if (now.messages == 0) return true;
    return now.messages < kMaxWaitingMessages && now.bytes <= limit && cost <= limit - now.bytes;
  }

  void Take(std::uint64_t cost) { taken_ = {taken_.bytes + cost, taken_.messages + 1}; }
  // Undoes a Take whose message was never sent.
  void Refund(std::uint64_t cost) { taken_ = {taken_.bytes - cost, taken_.messages - 1}; }
  void Free(std::uint64_t cost) { freed_ = {freed_.bytes + cost, freed_.messages + 1}; }

  // False if this is no news, or cannot be true.
  bool Update(Amount freed) {
    if (freed.messages <= freed_.messages || freed.messages > taken_.messages ||
        freed.bytes < freed_.bytes || freed.bytes > taken_.bytes) {
      return false;
    }
    freed_ = freed;
    return true;
  }

  Amount freed() const { return freed_; }
  Amount waiting() const {
    return {taken_.bytes - freed_.bytes, taken_.messages - freed_.messages};
  }

 private:
  Amount taken_;
  Amount freed_;
};

}  // namespace tensorferry::protocol
