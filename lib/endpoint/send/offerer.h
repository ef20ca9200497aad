#pragma once

#include <memory>

#include "channel/channel_set.h"
#include "endpoint/reporting/counters.h"
#include "endpoint/send/deliveries.h"
#include "endpoint/tensors/duplex_staging.h"

namespace tensorferry::internal {

// An offer that has gone ahead of its message, under that seq. It is null if none has.
struct ProvisionalOffer {
  std::shared_ptr<protocol::Offer> offer;
  std::uint64_t seq = 0;
};

// Offers staged payloads to their receivers, each on the best channel, and counts what becomes of
// them.
class Offerer {
 public:
  Offerer(const channel::ChannelSet& channels, const protocol::SessionTable& sessions,
          DuplexStaging& staging, Counters& counters)
      : channels_(channels), sessions_(sessions), staging_(staging), counters_(counters) {}

  // Offers a payload that is yet to be staged, if its channel can move it meanwhile.
  ProvisionalOffer OfferProvisionally(protocol::Session& to, const protocol::MessageHeader& header,
                                      const protocol::Region& payload) TF_LOCKED;
  // The route to `to` must have a channel for the payload, and the message must then be sent.
  // `started` is for transfer_seconds.
  protocol::OutboundMessage Prepare(protocol::PeerId to, protocol::StagedMessage staged,
                                    bool exclusive, ProvisionalOffer provisional,
                                    base::Time started, protocol::OnOutcome on_outcome) TF_LOCKED;
  void Count(const TransferRecord& transfer, const std::optional<Error>& failure) TF_LOCKED;

 private:
  const channel::ChannelSet& channels_ TF_UNDER_LOCK;
  const protocol::SessionTable& sessions_ TF_UNDER_LOCK;
  DuplexStaging& staging_;
  Counters& counters_;
};

}  // namespace tensorferry::internal
