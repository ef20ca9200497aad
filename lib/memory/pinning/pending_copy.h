#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorferry::memory {

// Records, for as long as it lives, the host memory that one copy to or from a device uses, whether
// directly or through bounce buffers. Thread-safe.
class PendingCopy {
 public:
  // Waits for the copies that have begun by now and that touch `range`.
  static void AwaitAll(std::span<const std::byte> range);

  PendingCopy();
  ~PendingCopy();
  PendingCopy(const PendingCopy&) = delete;
  PendingCopy& operator=(const PendingCopy&) = delete;

  // What lies between two ranges counts too: the host side of a copy is nearly always one block.
  void Include(std::span<const std::byte> range) const;

 private:
  std::uint64_t id_ = 0;
};

}  // namespace tensorferry::memory
