#pragma once

#include <optional>
#include <vector>

#include "channel/channel_set.h"
#include "device/device_arena.h"
#include "endpoint/endpoint_state.h"
#include "endpoint/peers/peer_table.h"
#include "endpoint/reporting/counters.h"
#include "endpoint/service_access.h"
#include "memory/staging.h"
#include "protocol/node.h"
#include "tensorferry/endpoint.h"

namespace tensorferry::internal {

// What reports read.
struct ReportContext {
  const EndpointState& state;
  EventLoop& loop;
  const memory::Staging& staging;
  const device::DeviceArena& device_arena;
  Counters& counters;
  const PeerTable& peers TF_UNDER_LOCK;
  const channel::ChannelSet& channels TF_UNDER_LOCK;
  const protocol::Node& node TF_UNDER_LOCK;
  mutable std::optional<StageActivity> activity TF_UNDER_LOCK;
};

// Call these without the endpoint's lock.
std::vector<PeerStatus> ListPeers(const ReportContext& context);
metrics::Snapshot TakeSnapshot(const ReportContext& context);

}  // namespace tensorferry::internal
