#pragma once

#include <cstdint>
#include <memory>

#include "memory/staging.h"

namespace tensorferry::device {

// An endpoint's GPU memory for staging: one DeviceSegment on each GPU that it sends from, made at
// the first send. Thread-safe.
class DeviceArena {
 public:
  // Smaller messages fit in their descriptors.
  static constexpr std::uint64_t kLeastBytes = 16 * kKiB + 1;

  struct Stats {
    std::uint64_t mapped_bytes = 0;
    std::uint64_t used_bytes = 0;
    std::uint64_t live_slots = 0;
    std::uint64_t times_full = 0;
    std::uint64_t times_refused = 0;  // By the driver.
  };

  // `size` is for each GPU, and may be 0.
  explicit DeviceArena(std::uint64_t size);

  bool is_on() const { return size_ > 0; }
  // Null if it has no room now. It does not wait for any, since the host arena can serve.
  std::shared_ptr<memory::Slot> TryReserve(int ordinal, std::uint64_t bytes);
  Stats stats() const;
  // Each segment goes with its last slot.
  void Close();

 private:
  struct Shared;

  void MakeSegment(int ordinal);

  const std::uint64_t size_;
  const std::shared_ptr<Shared> shared_;  // With the slots.
};

}  // namespace tensorferry::device
