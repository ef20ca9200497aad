#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "protocol/expiring_map.h"
#include "protocol/inbox/filter.h"

namespace tensorferry::protocol {

// Losses of any number of a sender's messages, of unknown requests. Such a gap in the inbox matches
// no filter on a request or a key. So each request or key that goes on with that sender, within
// `ttl` of the loss, is given a gap of its own, once.
class UnknownLosses {
 public:
  explicit UnknownLosses(Duration ttl) : ttl_(ttl) {}

  // `gap` is in the inbox.
  void Add(const InboundMessage& gap);

  // The gap that a receive must take first, if any. `next` is the message that it would take
  // otherwise, or null. `has_sent` says whether a peer has sent messages of its request.
  std::optional<InboundMessage> Take(const Filter& filter, const InboundMessage* next,
                                     const std::function<bool(PeerId)>& has_sent, Time now);

  // For when the inbox is empty: drops the losses that can concern no later message.
  void Expire(Time now);
  bool empty() const { return losses_.empty(); }

 private:
  struct Loss {
    std::shared_ptr<const Peer> sender;
    Error error;
    std::uint64_t serial = 0;
    Time until;
    ExpiringMap<bool> told;
  };

  Duration ttl_;
  std::deque<Loss> losses_;
};

}  // namespace tensorferry::protocol
