#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "channel/shm/loans.h"
#include "io/fd.h"
#include "io/poller.h"
#include "protocol/wire_fwd.h"
#include "transport/ring/ring.h"

namespace tensorferry::channel {

// One end of a handoff socket. Closing it tells the lender that nothing will be read again, so the
// borrower's end is shared with every view, and can outlive its endpoint.
//
// Send and Release are for any thread and never block: what the socket does not take waits here.
class HandoffSocket {
 public:
  enum class Received : std::uint8_t { kNothing, kPacket, kMalformed, kHangUp };
  enum class Passed : std::uint8_t { kYes, kWhenWritable, kLater };

  HandoffSocket(io::Fd socket, io::Poller& poller, std::function<void()> on_ready);

  void Send(const pb::Handoff& packet);
  void Release(LoanRange loans, bool skipped);
  void Signal(int ring_signal);
  // Releases go through these from now on, while there is room.
  void UseRings(std::shared_ptr<transport::RingPair> rings);
  // Passes a descriptor, or says when to try again. Nothing is kept.
  Passed Pass(const pb::Handoff& packet, int fd);
  // Sends what has been waiting.
  void Flush();

  // `fd` stays empty if this process had no room for the descriptor passed.
  Received Receive(pb::Handoff& packet, io::Fd& fd);
  void MarkReady() { watch_->MarkReady(); }

  // Stops reading and leaves the poller. Releases still go out.
  void Detach();

 private:
  struct Waiting {
    std::string packet;  // Empty for a release, which can grow while it waits.
    LoanRange released;
  };

  int Write(const std::string& packet, int fd = -1) const;
  bool ReleaseByRing(LoanRange loans);
  void Queue(Waiting waiting);
  void FlushLocked();
  void WantWrite(bool wanted);

  const io::Fd socket_;
  std::mutex mutex_;
  std::optional<io::Poller::Watch> watch_;
  std::deque<Waiting> backlog_;
  bool wants_write_ = false;
  std::shared_ptr<transport::RingPair> rings_;
  std::string record_;
};

}  // namespace tensorferry::channel
