#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "endpoint/strands.h"
#include "protocol/parcel.h"

namespace tensorferry::internal {

// What a Delivery shows. The endpoint's lock guards it.
struct DeliveryState {
  std::uint64_t id = 0;
  std::vector<protocol::PeerId> receivers;
  std::size_t undecided = 0;
  bool staged = false;
  bool done = false;
  std::optional<Error> failure;
  std::vector<protocol::OnOutcome> callbacks;
};

// The sends that are under way, and the failures that nobody has seen.
class Deliveries {
 public:
  explicit Deliveries(Strands& strands) : strands_(strands) {}

  // A send with this many outcomes to come.
  std::shared_ptr<DeliveryState> Begin(std::size_t receivers);
  void Decide(DeliveryState& state, const std::optional<Error>& failure);
  // Ends a send that reached nobody.
  void Fail(DeliveryState& state, const Error& failure);

  void AddUnseen(const Error& failure) { AddUnseen(++last_id_, failure); }
  void MarkSeen(const DeliveryState& state) { unseen_.erase(state.id); }
  // The first unseen failure, with a count of the rest. All of them are then seen.
  std::optional<Error> TakeUnseen();

  std::uint64_t last_id() const { return last_id_; }
  bool AllDoneThrough(std::uint64_t id) const {
    return pending_.empty() || pending_.begin()->first > id;
  }
  std::size_t pending() const { return pending_.size(); }

 private:
  void AddUnseen(std::uint64_t id, const Error& failure);

  Strands& strands_;
  std::uint64_t last_id_ = 0;
  std::map<std::uint64_t, std::shared_ptr<DeliveryState>> pending_;
  std::map<std::uint64_t, Error> unseen_;
  std::uint64_t unseen_and_not_kept_ = 0;
  std::optional<Error> last_not_kept_;
};

}  // namespace tensorferry::internal
