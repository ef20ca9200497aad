#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "memory/staging.h"
#include "protocol/messages.h"

namespace tensorferry::internal {

// The paths by which one peer can reach our bytes.
struct Route {
  protocol::PathSet paths;
  bool checksum = false;
  std::string reason;  // Why shm is not among them: the label of path_fallbacks_total.
  std::string detail;  // The same, for people.

  // `handoff_error` is the errno of connecting to the peer's handoff socket, or 0.
  static Route Between(const protocol::Profile& self, const protocol::Profile& peer,
                       int handoff_error);

  std::optional<Path> best() const;
  // Where a payload for this peer may be staged.
  memory::Tiers Tiers() const;
  // How the peer would reach a payload on `tier`, if at all.
  std::optional<Path> PathFrom(memory::Tier tier) const;
  // Whether a payload of `size` bytes rides in its descriptor, behind `waiting` unread messages.
  bool Embeds(std::uint64_t size, std::uint64_t waiting = 0) const;
};

}  // namespace tensorferry::internal
