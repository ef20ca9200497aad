#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "channel/channel.h"
#include "protocol/overtaking.h"

namespace tensorferry::channel {

// One peer's payloads that have no target yet. It says which may look for one: the oldest of its
// request, and one at a time from each range of sizes.
class RoomQueue {
 public:
  struct Turn {
    OfferId id;
    bool on_heap = false;  // It passes one that waits for the arena.
  };

  // `in_order`: the arena is given out in the order of arrival.
  explicit RoomQueue(bool in_order) : in_order_(in_order) {}

  bool empty() const { return waiting_.empty(); }

  void Add(const OfferId& id, const std::string& request_id, std::uint64_t size, base::Time now);
  // It has a target, has failed or is no longer wanted.
  void Remove(const OfferId& id, base::Time now);
  // Its turn on the heap has brought nothing.
  void Retry(const OfferId& id, base::Time now);

  // The turn lasts until Remove or Retry.
  std::optional<Turn> Next(base::Time now);
  // When Next may have more, if nothing else happens.
  base::Time next_due(base::Time now) const {
    return in_order_ && waiting_.size() > 1 && now < pass_at_ ? pass_at_ : base::kNever;
  }

 private:
  using Requests = std::map<std::string, std::set<OfferId>>;
  struct Waiting {
    Requests::iterator request;
    std::size_t range = 0;
  };
  struct Range {
    std::set<OfferId> firsts;  // Each is the oldest of its request.
    std::optional<OfferId> has_turn;
  };

  const bool in_order_;
  std::map<OfferId, Waiting> waiting_;
  Requests by_request_;
  std::array<Range, protocol::kSizeRanges> ranges_;
  base::Time pass_at_;
};

}  // namespace tensorferry::channel
