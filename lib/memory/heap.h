#pragma once

#include <cstdint>

#include "base/clock.h"
#include "memory/limits/memory_limits.h"
#include "memory/limits/room.h"

namespace tensorferry::memory {

// The headroom, less the process's heap slots. The kernel counts those only once they are written,
// and we cannot tell when that is, so the safe side is to count them again.
Room HeadroomBesideHeap(const MemoryLimits& limits);

// Keeps the books of the last tier. Not thread-safe.
class Heap {
 public:
  Heap(std::uint64_t max_bytes, const MemoryLimits& limits);

  const Room& ceiling() const { return ceiling_; }
  std::uint64_t used_bytes() const { return used_bytes_; }

  // Whether the headroom is too old for a request that has been trying `since` then.
  bool NeedsHeadroom(base::Time since) const { return measured_ + kRoomLifetime < since; }
  void SetHeadroom(Room headroom);

  // Counts `bytes` as used and returns null, or returns the limit in the way.
  const Room* Take(std::uint64_t bytes);
  void Give(std::uint64_t bytes);

 private:
  Room ceiling_;
  Room headroom_;
  base::Time measured_ = base::Time::min();
  std::uint64_t used_bytes_ = 0;
};

}  // namespace tensorferry::memory
