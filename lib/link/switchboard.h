#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "link/address.h"
#include "link/connections.h"
#include "link/dial.h"
#include "link/door.h"
#include "link/handoffs.h"
#include "link/presence.h"
#include "link/retained_chunk.h"
#include "link/run_dir_keeper.h"
#include "link/zmq_socket.h"
#include "protocol/node.h"

namespace tensorferry::link {

// Joins a Node to ZeroMQ. It dials addresses, exchanges hellos, and carries frames over each peer's
// newest connection. It promises nothing: the Node recovers whatever is lost.
class Switchboard {
 public:
  struct Progress {
    protocol::PeerId peer = 0;  // Who answers there now, if anyone.

    std::string trouble;
  };

  Switchboard(Presence& presence, Poller& poller, protocol::Node& node,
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
  void Pump(ZmqSocket& socket, Dial* dial, Dial::Lane* lane);
  void ReceiveOne(ZmqSocket& socket, Dial* dial, Dial::Lane* lane);
  void OnHello(const Connection& connection, const pb::Hello& hello, Dial* dial, bool bulk);
  void OnBroken(Dial& dial, Dial::Lane& lane);
  void SayHello(const Connection& connection, bool bulk);
  void SayStranger(const Connection& connection);
  void Resume(protocol::PeerId peer);
  protocol::PeerId PeerAt(Dial& dial) const;
  void Disconnect(Dial& dial);
  base::Time Tend(Dial& dial);

  Presence& presence_;
  protocol::Node& node_;
  OnPeerMalformed on_malformed_;
  Door door_;
  ZmqContext context_;
  std::optional<ZmqSocket> local_router_;
  std::optional<ZmqSocket> tcp_router_;
  std::optional<RunDirKeeper> run_dir_keeper_;
  RetainedChunk retained_chunk_;
  std::map<std::string, std::unique_ptr<Dial>> dials_;
  std::vector<std::unique_ptr<Dial>> retired_;  // Until the next Tick: one may be in its handler.
  // By address. It outlives the dial, so that a peer that has gone is still known by it.
  protocol::Recent<protocol::PeerId> last_peers_{8192, Duration::max()};
  Connections connections_;
  std::set<Connection> told_stranger_;
  std::set<protocol::PeerId> to_resume_;
  bool greeting_ = true;
  bool wants_tick_ = true;
};

}  // namespace tensorferry::link
