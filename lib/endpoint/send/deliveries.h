#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "endpoint/waiters.h"
#include "io/task_queues.h"
#include "protocol/messages.h"

namespace tensorferry::internal {

// What the metrics need of a message, once it has been delivered.
struct TransferRecord {
  Path path{};
  std::uint64_t bytes = 0;
  base::Time started;
};

// What a Delivery shows. The endpoint's lock guards it.
struct DeliveryState {
  struct Receiver {
    DeliveryState* delivery = nullptr;
    protocol::EntryId entry;  // Zeros until it is sent.
    std::optional<Error> failure;
  };

  Topic topic() const { return {.kind = Topic::Kind::kDelivery, .number = id}; }

  std::uint64_t id = 0;
  std::vector<Receiver> receivers;  // In the order of the call.
  std::size_t undecided = 0;
  bool staged = false;
  bool done = false;
  std::optional<Error> failure;  // Those of all the receivers, as one.
  std::vector<protocol::OnOutcome> callbacks;
  TransferRecord transfer;                                    // Only for a SmallSender.
  std::list<std::shared_ptr<DeliveryState>>::iterator place;  // In the pending list, until `done`.
};

// The sends that are under way, and the failures that nobody has seen.
class Deliveries {
 public:
  Deliveries(io::TaskQueues& task_queues, Waiters& waiters)
      : task_queues_(task_queues), waiters_(waiters) {}

  // A send with this many outcomes to come.
  std::shared_ptr<DeliveryState> Begin(std::size_t receivers);
  void Decide(DeliveryState::Receiver& receiver, const std::optional<Error>& failure);
  // A message that was delivered will never be read. Unless it merely expired, its Delivery fails.
  void OnLateFailure(const protocol::EntryId& entry, const Error& failure);

  void MarkSeen(const DeliveryState& state) { unseen_.erase(state.id); }
  // The first unseen failure, with a count of the rest and the next few. All of them are then seen.
  std::optional<Error> TakeUnseen();

  std::uint64_t last_id() const { return last_id_; }
  bool AllDoneThrough(std::uint64_t id) const {
    return pending_.empty() || pending_.front()->id > id;
  }
  std::size_t pending() const { return pending_.size(); }

 private:
  void AddUnseen(std::uint64_t id, const Error& failure);
  void Watch(DeliveryState::Receiver& receiver);

  io::TaskQueues& task_queues_;
  Waiters& waiters_;
  std::uint64_t last_id_ = 0;
  std::list<std::shared_ptr<DeliveryState>> pending_;  // Oldest first.
  std::list<std::shared_ptr<DeliveryState>> spare_;    // They succeeded, and nobody has them.
  // The delivered messages whose Delivery may still be looked at.
  std::map<protocol::EntryId, std::weak_ptr<DeliveryState>> watched_;
  std::size_t prune_watched_at_ = 0;
  std::map<std::uint64_t, Error> unseen_;
  std::uint64_t unseen_and_not_kept_ = 0;
  std::optional<Error> last_not_kept_;
};

}  // namespace tensorferry::internal
