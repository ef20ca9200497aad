#include "endpoint/peers/destination.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "endpoint/engine.h"

namespace tensorferry::internal {

using protocol::PeerId;
using protocol::Session;

Destination::Destination(const Target& target, const std::string& own_group)
    : peer_(target.peer()) {
  if (instance() == 0) address_ = transport::Address::Parse(peer_.address, own_group);
}

PeerId Destination::Known(Engine& engine) const {
  if (instance() != 0) return instance();
  if (!address_.is_local()) return engine.switchboard().LastPeerAt(address_);
  return engine.directory().FindLocal(address_.group, address_.name);
}

bool Destination::IsAbsent(Engine& engine) const {
  return instance() == 0 && address_.is_local() && engine.Usable(Known(engine)) == nullptr &&
         !engine.run_dir().IsLive(transport::NameStem(address_.group, address_.name));
}

bool Destination::IsDown(Engine& engine) const {
  const Session* session = engine.node().Find(Known(engine));
  if (session != nullptr && session->state() != protocol::PeerState::kLost) return false;
  const auto* departure =
      engine.directory().FindDeparture([&](const Peer& peer) { return Matches(engine, peer); });
  if (!IsRemoteAddress()) return session != nullptr || (departure != nullptr && IsAbsent(engine));
  if (departure == nullptr) return Known(engine) != 0;
  // A successor that has dialled us is about to answer our own dial, if it can be reached at all.
  return std::ranges::none_of(engine.directory().entries(), [&](const auto& entry) {
    const PeerTable::Entry& other = entry.second;
    return other.up && other.peer.address == departure->peer.address &&
           engine.node().now() - other.changed < engine.config().peer_timeout;
  });
}

Session* Destination::Reach(Engine& engine) const {
  if (instance() != 0) return ReachInstance(engine);
  Session* neighbour = address_.is_local() ? engine.Usable(Known(engine)) : nullptr;
  return neighbour != nullptr ? neighbour
                              : engine.Usable(engine.switchboard().Reach(address_).peer);
}

Session* Destination::ReachInstance(Engine& engine) const {
  if (Session* session = engine.Usable(instance())) return session;
  const auto lost = [&](std::string_view why) {
    return PeerLost(fmt::format("{} {}", Quoted(), why));
  };
  if (engine.handoffs().HasHungUp(instance())) throw lost("has died");
  const bool has_session = engine.node().Find(instance()) != nullptr;
  const auto* departure = engine.directory().FindDeparture(
      [&](const Peer& peer) { return peer.instance == instance(); });
  if (!has_session && departure != nullptr) throw lost(departure->why);

  const transport::Address address = transport::Address::Parse(peer_.address, engine.self().group);
  if (address.is_local() && !engine.run_dir().IsLive(transport::InstanceStem(instance()))) {
    if (has_session) return nullptr;  // It is on another node, and may dial us again.
    throw lost("has exited, or is on another node and has no `listen` address");
  }
  const PeerId there = engine.switchboard().Reach(address).peer;
  if (there != 0 && there != instance() && !has_session)
    throw lost("has been restarted or replaced");
  return nullptr;
}

Error Destination::Unreached(Engine& engine) const {
  const transport::Address address =
      instance() == 0 ? address_ : transport::Address::Parse(peer_.address, engine.self().group);
  const std::string trouble = engine.switchboard().TroubleAt(address);
  const auto* departure =
      engine.directory().FindDeparture([&](const Peer& peer) { return Matches(engine, peer); });
  if (departure != nullptr && trouble.empty()) {
    return PeerLost(fmt::format("{} {} and has not come back, so nothing was sent to it", Quoted(),
                                departure->why));
  }
  if (!trouble.empty()) return Timeout(fmt::format("cannot reach {}: {}", Quoted(), trouble));
  if (instance() != 0 && !address.is_local() && engine.node().Find(instance()) == nullptr) {
    return Timeout(
        fmt::format("{} has not answered at {}, the address that it gave. If this node cannot "
                    "reach that, set `advertise` there to one that it can",
                    Quoted(), base::Quote(peer_.address)));
  }
  if (instance() != 0 || Known(engine) != 0)
    return Timeout(fmt::format("{} has not answered in time", Quoted()));
  if (!address_.is_local()) {
    return Timeout(
        fmt::format("no endpoint has answered at {}. Check that it listens there, and that both "
                    "sides agree on curve.key and curve.allow",
                    Quoted()));
  }
  const bool live = engine.run_dir().IsLive(transport::NameStem(address_.group, address_.name));
  return Timeout(fmt::format("{} {} in group {} (run_dir {})",
                             live ? "there has been no answer yet from" : "there is no endpoint",
                             base::Quote(address_.name), base::Quote(address_.group),
                             base::Quote(engine.run_dir().path())));
}

bool Destination::Matches(Engine& engine, const Peer& peer) const {
  if (instance() != 0) return peer.instance == instance();
  if (address_.is_local()) {
    const bool bare_name = peer_.address == address_.name;
    return peer.name == address_.name && (bare_name || peer.group == address_.group);
  }
  const auto without_key = [](std::string_view address) {
    return address.substr(0, address.find('?'));
  };
  return without_key(peer.address) == without_key(peer_.address) || peer.instance == Known(engine);
}

std::optional<std::string_view> Destination::name() const {
  if (instance() != 0)
    return peer_.name.empty() ? std::nullopt : std::optional<std::string_view>(peer_.name);
  return address_.is_local() ? std::optional<std::string_view>(address_.name) : std::nullopt;
}

std::string Destination::Key() const {
  return instance() != 0 ? std::to_string(instance()) : address_.ToString();
}

std::string Destination::Quoted() const {
  return base::Quote(peer_.name.empty() ? peer_.address : peer_.name);
}

}  // namespace tensorferry::internal
