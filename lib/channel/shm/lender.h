#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string_view>

#include "channel/shm/handoff_socket.h"
#include "channel/shm/ring_ends.h"
#include "memory/staging.h"
#include "protocol/loans.h"
#include "protocol/messages.h"

namespace tensorferry::channel {

using OnMalformed = std::function<void(std::string_view why)>;

// Our end of the handoff socket over which one same-node peer borrows our memory. Destroy it only
// once that peer has hung up, or once none of our memory will be reused.
class Lender {
 public:
  Lender(io::Fd socket, protocol::PeerId self, bool with_ring, io::Poller& poller,
         std::function<void()> on_ready);

  // `payload` lies in `slot`, which it keeps.
  protocol::Loan Lend(const memory::Slot& slot, protocol::Payload payload, bool exclusive);
  bool HasPassed(std::uint64_t segment) const { return !to_pass_.contains(segment); }
  void Retire(std::uint64_t segment);
  void Recall();

  // Reads releases and passes waiting segments. False once the peer has hung up.
  bool Pump(const OnMalformed& on_malformed);
  // Whether Pump must be called again soon, since no event will come.
  bool needs_retry() const { return needs_retry_; }

  // Null unless frames go by ring.
  RingWriter* frames() const { return sends_frames_ ? ring_.get() : nullptr; }
  // Null unless releases may come by ring.
  const RingWriter* ring() const { return ring_.get(); }
  void ReadRing(const OnMalformed& on_malformed);

  const protocol::Loans& loans() const { return loans_; }

 private:
  void PassSegments();
  void Handle(const pb::Handoff* packet, const OnMalformed& on_malformed);

  HandoffSocket socket_;
  std::unique_ptr<RingWriter> ring_;
  bool sends_frames_ = true;
  protocol::Loans loans_;
  std::map<std::uint64_t, std::shared_ptr<memory::Segment>> to_pass_;
  std::set<std::uint64_t> passed_;
  std::size_t unacknowledged_ = 0;
  bool needs_retry_ = false;
};

}  // namespace tensorferry::channel
