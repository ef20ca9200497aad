#pragma once

#include <memory>

#include "channel/channel_set.h"
#include "endpoint/reporting/counters.h"
#include "endpoint/tensors/duplex_staging.h"

namespace tensorferry::internal {

// Offers staged payloads to their receivers, each on the best channel, and counts what becomes of
// them.
class Offerer {
 public:
  Offerer(const channel::ChannelSet& channels, const protocol::SessionTable& sessions,
          DuplexStaging& staging, Counters& counters)
      : channels_(channels), sessions_(sessions), staging_(staging), counters_(counters) {}

  // The route to `to` must have a channel for the payload, and the message must then be sent.
  // `started` is for transfer_seconds.
  protocol::OutboundMessage Prepare(protocol::PeerId to, protocol::StagedMessage staged,
                                    bool exclusive, base::Time started,
                                    protocol::OnOutcome on_outcome) TF_LOCKED;

 private:
  const channel::ChannelSet& channels_ TF_UNDER_LOCK;
  const protocol::SessionTable& sessions_ TF_UNDER_LOCK;
  DuplexStaging& staging_;
  Counters& counters_;
};

}  // namespace tensorferry::internal
