#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "protocol/batch.h"
#include "protocol/messages.h"
#include "protocol/wire_fwd.h"

namespace tensorferry::transport {

// `from` is 0 when the sender is not known.
using OnPeerMalformed = std::function<void(protocol::PeerId from, std::string_view why)>;

// How a peer is connected over TCP, if it is.
struct TcpContact {
  std::string dialled_host;  // Numeric. Empty unless we have dialled it.
  bool has_dialled_us = false;
};

// One way for frames to travel. A transport gives what it receives to protocol::SessionTable. It
// promises nothing: the protocol recovers whatever is lost, repeated or reordered.
//
// Every method is called under the endpoint's lock, and must not block.
class Transport {
 public:
  struct Progress {
    bool more = false;               // Call Advance again at once.
    base::Time next = base::kNever;  // Otherwise, no later than this.
  };

  virtual ~Transport() = default;

  // `bytes` is the frame's second part, or null. False if this transport cannot take the frame to
  // that peer, in which case the next one is tried.
  virtual bool Send(protocol::PeerId to, const pb::Frame& frame, const protocol::Region* bytes) = 0;
  virtual bool Send(protocol::PeerId to, const protocol::Batch& batch) = 0;
  // Called after every round of events, so it must be quick when there is nothing to do.
  virtual Progress Advance() = 0;
  // What Advance has left to do, apart from reading input.
  virtual Progress Outlook() const = 0;
  // The peer is gone for good.
  virtual void Forget(protocol::PeerId /*peer*/) {}
};

}  // namespace tensorferry::transport
