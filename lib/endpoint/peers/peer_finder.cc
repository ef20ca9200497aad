#include "endpoint/peers/peer_finder.h"

#include <fmt/core.h>

#include <utility>

#include "base/text.h"

namespace tensorferry::internal {

using protocol::PeerId;
using protocol::PeerState;
using protocol::Session;

constexpr std::size_t kMaxReached = 8192;

Session* PeerFinder::Usable(PeerId peer) const {
  Session* session = sessions_.Find(peer);
  const bool up = session != nullptr && session->state() == PeerState::kUp;
  return up && !channels_.HasHungUp(peer) ? session : nullptr;
}

PeerId PeerFinder::Known(const Destination& to) const {
  if (to.instance() != 0) return to.instance();
  if (to.address.is_local()) return peers_.FindLocal(to.address.group, to.address.name);
  const PeerId last = zmq_.LastPeerAt(to.address);
  if (Usable(last) != nullptr) return last;
  // It may have dialled us, or have been reached by its name.
  const PeerId connected = peers_.FindByAddress(to.address.ToString());
  return connected != 0 ? connected : last;
}

bool PeerFinder::IsNameTaken(const transport::Address& address) const {
  return run_dir_.IsLive(transport::NameStem(address.group, address.name));
}

bool PeerFinder::IsAbsent(const Destination& to) const {
  return to.is_local_name() && Usable(Known(to)) == nullptr && !IsNameTaken(to.address);
}

const PeerTable::Departure* PeerFinder::FindDeparture(const Destination& to) const {
  return peers_.FindDeparture([&](const Peer& peer) { return Matches(to, peer); });
}

bool PeerFinder::IsDown(const Destination& to) const {
  const PeerId known = to.is_remote_address() ? zmq_.LastPeerAt(to.address) : Known(to);
  const Session* session = sessions_.Find(known);
  if (session != nullptr && session->state() != PeerState::kLost) return false;
  const auto* departure = FindDeparture(to);
  if (!to.is_remote_address()) return session != nullptr || (departure != nullptr && IsAbsent(to));
  if (departure == nullptr) return known != 0;
  // A successor that has dialled us is about to answer our own dial, if it can be reached at all.
  const PeerTable::Entry* successor = peers_.Find(peers_.FindByAddress(departure->peer.address));
  return successor == nullptr || sessions_.now() - successor->changed >= state_.config.peer_timeout;
}

Session* PeerFinder::Reach(const Destination& to) {
  if (to.instance() != 0) return ReachInstance(to);
  Session* neighbour = to.address.is_local() ? Usable(Known(to)) : nullptr;
  Session* session = neighbour != nullptr ? neighbour : Usable(zmq_.Dial(to.address));
  ForgetIfStale();
  if (session != nullptr && reached_.size() < kMaxReached)
    reached_[to.peer.address] = session->id();
  return session;
}

void PeerFinder::ForgetIfStale() {
  const std::uint64_t changes = peers_.clock() + zmq_.connection_changes();
  if (std::exchange(changes_seen_, changes) == changes) return;
  reached_.clear();
  last_recalled_ = nullptr;
}

Session* PeerFinder::Recall(const Target& to) {
  const Peer& peer = to.peer();
  if (peer.instance != 0) return Usable(peer.instance);
  ForgetIfStale();
  if (last_recalled_ == nullptr || last_recalled_->first != peer.address) {
    const auto found = reached_.find(peer.address);
    if (found == reached_.end()) return nullptr;
    last_recalled_ = &*found;
  }
  return Usable(last_recalled_->second);
}

Session* PeerFinder::ReachInstance(const Destination& to) {
  const PeerId instance = to.instance();
  if (Session* session = Usable(instance)) return session;
  const auto lost = [&](std::string_view why) {
    return PeerLost(fmt::format("{} {}", to.Quoted(), why));
  };
  if (channels_.HasHungUp(instance)) throw lost("has died");
  const bool has_session = sessions_.Find(instance) != nullptr;
  const auto* departure = FindDeparture(to);
  if (!has_session && departure != nullptr) throw lost(departure->why);

  const auto address = transport::Address::Parse(to.peer.address, state_.self.group);
  if (address.is_local() && !run_dir_.IsLive(transport::InstanceStem(instance))) {
    if (has_session) return nullptr;  // It is on another node, and may dial us again.
    throw lost("has exited, or is on another node and has no `listen` address");
  }
  const PeerId there = zmq_.Dial(address);
  if (there != 0 && there != instance && !has_session) throw lost("has been restarted or replaced");
  return nullptr;
}

Error PeerFinder::Unreached(const Destination& to) const {
  const transport::Address address =
      to.instance() == 0 ? to.address
                         : transport::Address::Parse(to.peer.address, state_.self.group);
  const std::string quoted = to.Quoted();
  if (const std::string trouble = zmq_.TroubleAt(address); !trouble.empty())
    return Timeout(fmt::format("cannot reach {}: {}", quoted, trouble));
  if (const auto* departure = FindDeparture(to)) {
    return PeerLost(fmt::format("{} {} and has not come back, so nothing was sent to it", quoted,
                                departure->why));
  }
  if (to.instance() != 0 && !address.is_local() && sessions_.Find(to.instance()) == nullptr) {
    return Timeout(
        fmt::format("{} has not answered at {}, the address that it gave. If this node cannot "
                    "reach that, set `advertise` there to one that it can",
                    quoted, base::Quote(to.peer.address)));
  }
  if (Known(to) != 0) return Timeout(fmt::format("{} has not answered in time", quoted));
  if (!address.is_local()) {
    return Timeout(
        fmt::format("no endpoint has answered at {}. Check that it listens there, and that both "
                    "sides agree on curve.key and curve.allow",
                    quoted));
  }
  return Timeout(fmt::format(
      "{} {} in group {} (run_dir {})",
      IsNameTaken(address) ? "there has been no answer yet from" : "there is no endpoint",
      base::Quote(address.name), base::Quote(address.group), base::Quote(run_dir_.path())));
}

bool PeerFinder::Matches(const Destination& to, const Peer& peer) const {
  if (to.instance() != 0) return peer.instance == to.instance();
  if (to.address.is_local()) {
    const bool bare_name = to.peer.address == to.address.name;
    return peer.name == to.address.name && (bare_name || peer.group == to.address.group);
  }
  return WithoutKey(peer.address) == WithoutKey(to.peer.address) ||
         peer.instance == zmq_.LastPeerAt(to.address);
}

}  // namespace tensorferry::internal
