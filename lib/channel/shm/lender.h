#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string_view>

#include "channel/shm/handoff_socket.h"
#include "channel/shm/loans.h"
#include "device/device_segment.h"
#include "memory/staging.h"
#include "protocol/messages.h"
#include "transport/ring/ring_ends.h"

namespace tensorferry::channel {

using OnMalformed = std::function<void(std::string_view why)>;

// Our end of the handoff socket over which one same-node peer borrows our memory. Destroy it only
// once that peer has hung up, or once none of our memory will be reused.
class Lender {
 public:
  Lender(io::Fd socket, PeerId self, io::Poller& poller, std::function<void()> on_ready,
         OnMalformed on_malformed);

  // Passes the borrower a pair of rings, if that can be done now.
  void OfferRings(transport::RingTransport& transport, PeerId borrower);

  // `payload` lies in a slot of the arena, the spill arena or the device arena.
  Loan Lend(const Region& payload, bool exclusive);
  bool HasPassed(std::uint64_t segment) const { return !to_pass_.contains(segment); }
  // Whether the borrower has mapped a segment of GPU memory. Unset until it has said.
  std::optional<bool> HasMapped(std::uint64_t segment) const;
  bool has_refused_gpu_memory() const { return has_refused_gpu_memory_; }
  void Retire(std::uint64_t segment);
  void Recall();

  // Reads releases and passes waiting segments. False once the peer has hung up.
  bool Pump();
  // Whether Pump must be called again soon, since no event will come.
  bool needs_retry() const { return needs_retry_; }

  const Loans& loans() const { return loans_; }

 private:
  // One of the two is set.
  struct Passing {
    std::shared_ptr<memory::Segment> host;
    std::shared_ptr<device::DeviceSegment> gpu;
  };

  void PassSegments();
  void Handle(const pb::Handoff* packet);

  HandoffSocket socket_;
  const OnMalformed on_malformed_;
  std::optional<transport::RingWriter> ring_;
  Loans loans_;
  std::map<std::uint64_t, Passing> to_pass_;
  std::set<std::uint64_t> passed_;
  std::map<std::uint64_t, std::optional<bool>> gpu_answers_;
  bool has_refused_gpu_memory_ = false;
  std::size_t unacknowledged_ = 0;
  bool needs_retry_ = false;
};

}  // namespace tensorferry::channel
