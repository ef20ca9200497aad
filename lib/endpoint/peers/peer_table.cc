#include "endpoint/peers/peer_table.h"

#include <algorithm>

namespace tensorferry::internal {
namespace {

constexpr std::size_t kMaxDepartures = 256;

}  // namespace

void PeerTable::Add(Entry entry) {
  const Peer& peer = entry.peer;
  if (entry.same_node) local_names_[{peer.group, peer.name}] = peer.instance;
  const protocol::PeerId id = peer.instance;
  entries_.insert_or_assign(id, std::move(entry));
}

void PeerTable::Update(protocol::PeerId id, protocol::PeerState state, std::string_view why,
                       base::Time now) {
  Entry& entry = entries_.at(id);
  const bool was_up = std::exchange(entry.up, state == protocol::PeerState::kUp);
  const bool gone = state == protocol::PeerState::kGone;
  entry.changed = now;
  ++clock_;

  const auto same = [&](const Departure& departure) { return departure.peer.instance == id; };
  const auto earlier = std::find_if(departures_.begin(), departures_.end(), same);
  if (!entry.up && !was_up && earlier != departures_.end()) {
    earlier->gone = gone;
    earlier->why = why;
  } else if (earlier != departures_.end()) {
    departures_.erase(earlier);
  }
  if (entry.up) {
    entry.up_since = clock_;
  } else if (was_up) {
    departures_.push_front({entry.peer, std::string(why), gone, clock_});
    if (departures_.size() > kMaxDepartures) departures_.pop_back();
  }
  if (!gone) return;
  const auto named = local_names_.find({entry.peer.group, entry.peer.name});
  if (named != local_names_.end() && named->second == id) local_names_.erase(named);
  entries_.erase(id);
}

const PeerTable::Entry* PeerTable::Find(protocol::PeerId id) const {
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : &found->second;
}

protocol::PeerId PeerTable::FindLocal(const std::string& group, const std::string& name) const {
  const auto found = local_names_.find({group, name});
  return found == local_names_.end() ? 0 : found->second;
}

protocol::PeerId PeerTable::FindByAddress(std::string_view address) const {
  const Entry* newest = nullptr;
  for (const auto& [id, entry] : entries_) {
    if (!entry.up || WithoutKey(entry.peer.address) != WithoutKey(address)) continue;
    if (newest == nullptr || entry.up_since > newest->up_since) newest = &entry;
  }
  return newest != nullptr ? newest->peer.instance : 0;
}

const PeerTable::Departure* PeerTable::FindDeparture(const Match& match) const {
  for (const Departure& departure : departures_) {
    if (match(departure.peer)) return &departure;
  }
  return nullptr;
}

const PeerTable::Departure* PeerTable::TakeLoss(const Match& match, std::uint64_t since) {
  const Departure* loss = nullptr;
  for (Departure& departure : departures_) {
    if ((departure.reported && departure.when <= since) || !match(departure.peer)) continue;
    departure.reported = true;
    // A successor that was there when the receive began is the one that it is waiting for.
    const bool succeeded = std::any_of(entries_.begin(), entries_.end(), [&](const auto& entry) {
      return entry.second.up && entry.second.up_since <= since && match(entry.second.peer);
    });
    if (!succeeded && loss == nullptr) loss = &departure;
  }
  return loss;
}

}  // namespace tensorferry::internal
