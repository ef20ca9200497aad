#pragma once

#include <string>
#include <unordered_map>

#include "channel/channel_set.h"
#include "endpoint/endpoint_state.h"
#include "endpoint/peers/destination.h"
#include "endpoint/peers/peer_table.h"
#include "transport/zmq/zmq_transport.h"

namespace tensorferry::internal {

// Finds the peer that a name, an address or an instance means. It needs the endpoint's lock, and
// must not be used once the endpoint has closed.
class PeerFinder {
 public:
  PeerFinder(const EndpointState& state, const protocol::SessionTable& sessions,
             const PeerTable& peers, const channel::ChannelSet& channels,
             transport::ZmqTransport& zmq, const io::RunDir& run_dir)
      : state_(state),
        sessions_(sessions),
        peers_(peers),
        channels_(channels),
        zmq_(zmq),
        run_dir_(run_dir) {}

  // The session with `peer`, if it can take a message now.
  protocol::Session* Usable(protocol::PeerId peer) const;
  // The same for a destination. If there is none, starts or keeps dialling. Throws PeerLost when
  // there never will be one.
  protocol::Session* Reach(const Destination& to);
  // What Reach would give, if that is known without parsing or dialling. Otherwise null.
  protocol::Session* Recall(const Target& to);
  // Who it means, as far as is known without dialling, or 0.
  protocol::PeerId Known(const Destination& to) const;
  // Why Reach has given nothing: PeerLost for a peer that we once had, else Timeout.
  Error Unreached(const Destination& to) const;

  bool Matches(const Destination& to, const Peer& peer) const;
  // Whether it is a name on this node that nobody has.
  bool IsAbsent(const Destination& to) const;
  // Whether the peer that it meant is lost or gone, and no successor is known to be there.
  bool IsDown(const Destination& to) const;

 private:
  protocol::Session* ReachInstance(const Destination& to);
  void ForgetIfStale();
  const PeerTable::Departure* FindDeparture(const Destination& to) const;
  bool IsNameTaken(const transport::Address& address) const;

  const EndpointState& state_;
  const protocol::SessionTable& sessions_;
  const PeerTable& peers_;
  const channel::ChannelSet& channels_;
  transport::ZmqTransport& zmq_;
  const io::RunDir& run_dir_;

  // By the target's text, since a peer or a connection last came or went.
  std::unordered_map<std::string, protocol::PeerId> reached_;
  const decltype(reached_)::value_type* last_recalled_ = nullptr;
  std::uint64_t changes_seen_ = 0;
};

}  // namespace tensorferry::internal
