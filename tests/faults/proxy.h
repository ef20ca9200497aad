#pragma once

#include <array>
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
  // It listens on 127.0.0.2, at a free port unless one is given.
  explicit Proxy(const Text& target, std::uint16_t port = 0);

  const Text& address() const { return address_; }

  // Ends every connection that gets this far, losing what it had read.
  void CutAt(std::uint64_t offset) { orders_->cut_at = offset; }
  // Inverts that byte, once.
  void FlipAt(std::uint64_t offset) { orders_->flip_at = offset; }
  // Holds up every connection that gets this far, until Resume.
  void StallAt(std::uint64_t offset) { orders_->stall_at = offset; }
  void Resume() { orders_->stall_at = kNever; }

  // Has `seen` tell whether these bytes have passed. Call it before they can.
  void LookFor(const std::array<char, 16>& bytes) { orders_->wanted = bytes; }
  bool seen() const { return orders_->seen; }
  std::uint64_t relayed() const { return orders_->relayed; }

  // How often it has cut, flipped or stalled.
  int faults() const { return orders_->faults; }

 private:
  static constexpr std::uint64_t kNever = UINT64_MAX;

  // In memory that the two processes share.
  struct Orders {
    std::atomic<std::uint64_t> cut_at{kNever};
    std::atomic<std::uint64_t> flip_at{kNever};
    std::atomic<std::uint64_t> stall_at{kNever};
    std::atomic<int> faults{0};
    std::optional<std::array<char, 16>> wanted;
    std::atomic<bool> seen{false};
    std::atomic<std::uint64_t> relayed{0};
  };

  static void Relay(int from, int to, Orders& orders);

  std::shared_ptr<Orders> orders_;
  Text address_;
  std::optional<Child> child_;
};

}  // namespace tensorferry::testing
