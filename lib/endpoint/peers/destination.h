#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/text.h"
#include "tensorferry/endpoint.h"
#include "transport/address.h"

namespace tensorferry::internal {

// A Target, parsed. PeerFinder finds whoever it means.
struct Destination {
  // Throws InvalidArgument.
  Destination(const Target& target, const std::string& own_group) : peer(target.peer()) {
    if (instance() == 0) address = transport::Address::Parse(peer.address, own_group);
  }

  std::uint64_t instance() const { return peer.instance; }
  bool is_local_name() const { return instance() == 0 && address.is_local(); }
  bool is_remote_address() const { return instance() == 0 && !address.is_local(); }

  // The name that every match has, if that is known.
  std::optional<std::string_view> name() const {
    if (is_local_name()) return address.name;
    if (instance() == 0 || peer.name.empty()) return std::nullopt;
    return peer.name;
  }
  // The same for every spelling of one name or address.
  std::string Key() const {
    return instance() != 0 ? std::to_string(instance()) : address.ToString();
  }
  std::string Quoted() const { return base::Quote(peer.name.empty() ? peer.address : peer.name); }

  Peer peer;
  transport::Address address;  // Unless the target is an instance.
};

}  // namespace tensorferry::internal
