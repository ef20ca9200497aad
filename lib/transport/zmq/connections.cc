#include "transport/zmq/connections.h"

namespace tensorferry::transport {
namespace {

constexpr std::size_t kMaxPerPeer = 32;

}  // namespace

void Connections::Bind(const Connection& connection, protocol::PeerId peer, bool bulk) {
  Unbind(connection);
  peers_[connection] = peer;
  std::vector<Bound>& bound = by_peer_[peer];
  bound.push_back({connection, bulk});
  if (bound.size() > kMaxPerPeer) Unbind(Connection(bound.front().connection));
}

protocol::PeerId Connections::Unbind(const Connection& connection) {
  ++changes_;
  const auto entry = peers_.extract(connection);
  if (entry.empty()) return 0;
  const auto bound = by_peer_.find(entry.mapped());
  std::erase_if(bound->second, [&](const Bound& other) { return other.connection == entry.key(); });
  if (bound->second.empty()) by_peer_.erase(bound);
  return entry.mapped();
}

void Connections::UnbindPeer(protocol::PeerId peer) {
  ++changes_;
  const auto entry = by_peer_.extract(peer);
  if (entry.empty()) return;
  for (const Bound& bound : entry.mapped()) peers_.erase(bound.connection);
}

void Connections::Mute(const Connection& connection) {
  for (Bound& bound : by_peer_.at(peers_.at(connection))) {
    if (bound.connection == connection) bound.muted = true;
  }
}

protocol::PeerId Connections::PeerAt(const Connection& connection) const {
  const auto found = peers_.find(connection);
  return found == peers_.end() ? 0 : found->second;
}

std::vector<const ZmqSocket*> Connections::SocketsOf(protocol::PeerId peer) const {
  std::vector<const ZmqSocket*> sockets;
  if (const auto found = by_peer_.find(peer); found != by_peer_.end()) {
    for (const Bound& bound : found->second) sockets.push_back(bound.connection.socket);
  }
  return sockets;
}

const Connection* Connections::Newest(protocol::PeerId peer, bool bulk) const {
  const auto found = by_peer_.find(peer);
  if (found == by_peer_.end()) return nullptr;
  const Connection* newest = nullptr;
  for (const Bound& bound : found->second) {
    if (bound.bulk == bulk && !bound.muted) newest = &bound.connection;
  }
  return newest;
}

}  // namespace tensorferry::transport
