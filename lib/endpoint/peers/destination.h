#pragma once

#include <optional>
#include <string>

#include "protocol/session/session.h"
#include "tensorferry/endpoint.h"
#include "transport/address.h"

namespace tensorferry::internal {

class Engine;

// A Target, and the search for whoever it means.
class Destination {
 public:
  // Throws InvalidArgument.
  Destination(const Target& target, const std::string& own_group);

  // The rest need a section.

  // The session that can take a message for it now. If there is none, starts or keeps dialling.
  // Throws PeerLost when there never will be one.
  protocol::Session* Reach(Engine& engine) const;
  // Who it means, as far as is known without dialling, or 0.
  protocol::PeerId Known(Engine& engine) const;
  // Why Reach has given nothing: PeerLost for a peer that we once had, else Timeout.
  Error Unreached(Engine& engine) const;

  bool Matches(Engine& engine, const Peer& peer) const;
  // The name that every match has, if that is known.
  std::optional<std::string_view> name() const;
  protocol::PeerId instance() const { return peer_.instance; }
  // The same for every spelling of one name or address.
  std::string Key() const;
  std::string Quoted() const;
  // Whether it is a name on this node that nobody has.
  bool IsAbsent(Engine& engine) const;
  // Whether the peer that it meant is lost or gone, and no successor is known to be there.
  bool IsDown(Engine& engine) const;
  // Whether only dialling can show who is there.
  bool IsRemoteAddress() const { return instance() == 0 && !address_.is_local(); }

 private:
  protocol::Session* ReachInstance(Engine& engine) const;

  Peer peer_;
  transport::Address address_;  // Unless the target is an instance.
};

}  // namespace tensorferry::internal
