#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "protocol/host.h"

namespace tensorferry::internal {

// An address without the CURVE key that may end it.
inline std::string_view WithoutKey(std::string_view address) {
  return address.substr(0, address.find('?'));
}

// The peers that an endpoint knows, and the last few that it has lost.
class PeerTable {
 public:
  struct Entry {
    Peer peer;
    bool same_node = false;
    bool up = false;
    std::uint64_t up_since = 0;  // A value of `clock`.
    base::Time changed;
  };

  struct Departure {
    Peer peer;
    std::string why;
    bool gone = false;  // For good.
    std::uint64_t when = 0;
    bool reported = false;
  };

  using Match = std::function<bool(const Peer&)>;

  void Add(Entry entry);
  void Update(protocol::PeerId id, protocol::PeerState state, std::string_view why, base::Time now);

  const Entry* Find(protocol::PeerId id) const;
  // The newest same-node peer of that name, or 0.
  protocol::PeerId FindLocal(const std::string& group, const std::string& name) const;
  // A peer that is up and gives this address as its own, or 0.
  protocol::PeerId FindByAddress(std::string_view address) const;
  // The latest that matches, or null.
  const Departure* FindDeparture(const Match& match) const;

  // Counts arrivals and departures.
  std::uint64_t clock() const { return clock_; }
  // The loss that a receive, filtered by `match` and begun at `since`, must report. A loss is
  // reported to all who were waiting and otherwise once, so that a caller can wait for a restart.
  const Departure* TakeLoss(const Match& match, std::uint64_t since);

  const std::map<protocol::PeerId, Entry>& entries() const { return entries_; }

 private:
  std::map<protocol::PeerId, Entry> entries_;
  std::map<std::pair<std::string, std::string>, protocol::PeerId> local_names_;
  std::deque<Departure> departures_;  // Latest first.
  std::uint64_t clock_ = 0;
};

}  // namespace tensorferry::internal
