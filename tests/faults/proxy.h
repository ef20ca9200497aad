#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "faults/worker.h"

namespace tensorferry::testing {

// A process that relays TCP connections to one loopback address, and mistreats them when told.
// Offsets count the bytes that one connection has carried towards that address.
class Proxy {
 public:
  explicit Proxy(const Text& target);

  const Text& address() const { return address_; }

  // Ends every connection that gets this far, losing what it had read.
  void CutAt(std::uint64_t offset) { orders_->cut_at = offset; }
  // Inverts that byte, once.
  void FlipAt(std::uint64_t offset) { orders_->flip_at = offset; }
  // Holds up every connection that gets this far, until Resume.
  void StallAt(std::uint64_t offset) { orders_->stall_at = offset; }
  void Resume() { orders_->stall_at = kNever; }

  // How often it has done any of those.
  int faults() const { return orders_->faults; }

 private:
  static constexpr std::uint64_t kNever = UINT64_MAX;

  // In memory that the two processes share.
  struct Orders {
    std::atomic<std::uint64_t> cut_at{kNever};
    std::atomic<std::uint64_t> flip_at{kNever};
    std::atomic<std::uint64_t> stall_at{kNever};
    std::atomic<int> faults{0};
  };

  static void Relay(int from, int to, Orders& orders);

  std::shared_ptr<Orders> orders_;
  Text address_;
  std::optional<Child> child_;
};

}  // namespace tensorferry::testing
