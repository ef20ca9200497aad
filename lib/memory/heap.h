#pragma once

#include <cstdint>

#include "base/clock.h"
#include "memory/limits/allowance.h"
#include "memory/limits/memory_limits.h"

namespace tensorferry::memory {

// The headroom, less the process's heap slots. The kernel counts those only once they are written,
// and we cannot tell when that is, so the safe side is to count them again.
Allowance HeadroomBesideHeap(const MemoryLimits& limits);

// Counts the bytes of the heap tier against its limits. Not thread-safe.
class Heap {
 public:
  Heap(std::uint64_t max_bytes, const MemoryLimits& limits);

  const Allowance& ceiling() const { return ceiling_; }
  std::uint64_t used_bytes() const { return used_bytes_; }

  // Whether the headroom is too old for a request that needs a measurement from about `since`.
  bool NeedsHeadroom(base::Time since) const { return measured_ + kAllowanceLifetime < since; }
  void SetHeadroom(Allowance headroom);

  // Counts `bytes` as used and returns null, or returns the limit in the way.
  const Allowance* Allocate(std::uint64_t bytes);
  void Free(std::uint64_t bytes);

 private:
  Allowance ceiling_;
  Allowance headroom_;
  base::Time measured_ = base::Time::min();
  std::uint64_t used_bytes_ = 0;
};

}  // namespace tensorferry::memory
