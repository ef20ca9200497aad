#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "protocol/messages.h"

namespace tensorferry::transport {

class ZmqSocket;

// One connection: a DEALER, or one of a ROUTER's routes.
struct Connection {
  ZmqSocket* socket = nullptr;
  std::string route;

  friend auto operator<=>(const Connection&, const Connection&) = default;
};

// Which peer has said hello on which connection. A peer may have several: each side can dial, by
// several addresses, and a ROUTER is not told when one breaks.
class Connections {
 public:
  void Bind(const Connection& connection, protocol::PeerId peer, bool bulk);
  // Returns the peer that it led to, or 0.
  protocol::PeerId Unbind(const Connection& connection);
  void UnbindPeer(protocol::PeerId peer);
  // Keeps a bound connection from Newest, while what it has brought is still read.
  void Mute(const Connection& connection);

  // 0 if nobody has said hello on it.
  protocol::PeerId PeerAt(const Connection& connection) const;
  std::vector<const ZmqSocket*> SocketsOf(protocol::PeerId peer) const;
  // The newest connection of that kind, or null.
  const Connection* Newest(protocol::PeerId peer, bool bulk) const;
  std::uint64_t changes() const { return changes_; }

 private:
  struct Bound {
    Connection connection;
    bool bulk = false;
    bool muted = false;
  };

  std::map<Connection, protocol::PeerId> peers_;
  std::unordered_map<protocol::PeerId, std::vector<Bound>> by_peer_;  // Oldest first.
  std::uint64_t changes_ = 0;
};

}  // namespace tensorferry::transport
