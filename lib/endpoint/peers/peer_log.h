#pragma once

#include <string_view>

#include "channel/route.h"
#include "endpoint/endpoint_state.h"
#include "endpoint/peers/peer_table.h"

namespace tensorferry::internal {

// Logs that a peer has come up, or has been lost. `entry` does not show the change yet.
void LogPeerChange(const EndpointState& own, const PeerTable::Entry& entry,
                   const channel::Route& route, protocol::PeerState state, std::string_view why);

}  // namespace tensorferry::internal
