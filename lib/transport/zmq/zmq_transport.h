#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "protocol/node.h"
#include "transport/address.h"
#include "transport/presence.h"
#include "transport/transport.h"
#include "transport/zmq/connect_gate.h"
#include "transport/zmq/connections.h"
#include "transport/zmq/dialer.h"
#include "transport/zmq/retained_chunk.h"
#include "transport/zmq/run_dir_keeper.h"
#include "transport/zmq/zmq_socket.h"

namespace tensorferry::transport {

// Joins a Node to ZeroMQ. It dials addresses, exchanges hellos, and carries frames over each peer's
// newest connection. It promises nothing: the Node recovers whatever is lost.
class ZmqTransport {
 public:
  struct Progress {
    protocol::PeerId peer = 0;  // Who answers there now, if anyone.

    std::string trouble;
  };

  ZmqTransport(Presence& presence, io::Poller& poller, protocol::Node& node,
               OnPeerMalformed on_malformed);

  Presence& presence() { return presence_; }

  // Dials `address`, and keeps at it for some seconds more.
  Progress Reach(const Address& address);
  // Who last answered at `address`, or 0. It does not dial.
  protocol::PeerId LastPeerAt(const Address& address) const;
  // Why there is no connection to `address`, if it is being dialled and that is known.
  std::string TroubleAt(const Address& address) const;
  bool IsConnected(protocol::PeerId peer) { return connections_.Newest(peer, false) != nullptr; }

  void Transmit(protocol::PeerId to, const pb::Frame& frame,
                const protocol::Payload* chunk = nullptr);

  // Drops the connections of a peer that is gone.
  void Forget(protocol::PeerId peer);
  // Answers no more hellos.
  void StopGreeting() { greeting_ = false; }

  // Returns when it is next needed.
  base::Time Tick();
  bool TakeTickRequest() { return std::exchange(wants_tick_, false); }

 private:
  void Pump(ZmqSocket& socket, Dialer* dial, Dialer::Socket* dialed);
  void ReceiveOne(ZmqSocket& socket, Dialer* dial, Dialer::Socket* dialed);
  void OnHello(const Connection& connection, const pb::Hello& hello, Dialer* dial, bool bulk);
  void OnBroken(Dialer& dial, Dialer::Socket& dialed);
  void SayHello(const Connection& connection, bool bulk);
  void SayStranger(const Connection& connection);
  void Resume(protocol::PeerId peer);
  protocol::PeerId PeerAt(Dialer& dial) const;
  void Disconnect(Dialer& dial);
  base::Time Tend(Dialer& dial);

  Presence& presence_;
  protocol::Node& node_;
  OnPeerMalformed on_malformed_;
  ConnectGate gate_;
  ZmqContext context_;
  std::optional<ZmqSocket> local_router_;
  std::optional<ZmqSocket> tcp_router_;
  std::optional<RunDirKeeper> run_dir_keeper_;
  RetainedChunk retained_chunk_;
  std::map<std::string, std::unique_ptr<Dialer>> dials_;
  std::vector<std::unique_ptr<Dialer>> retired_;  // Until the next Tick: one may be in its handler.
  // By address. It outlives the dial, so that a peer that has gone is still known by it.
  protocol::ExpiringMap<protocol::PeerId> last_peers_{8192, Duration::max()};
  Connections connections_;
  std::set<Connection> told_stranger_;
  std::set<protocol::PeerId> to_resume_;
  bool greeting_ = true;
  bool wants_tick_ = true;
};

}  // namespace tensorferry::transport
