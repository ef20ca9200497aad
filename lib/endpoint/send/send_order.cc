#include "endpoint/send/send_order.h"

#include <algorithm>
#include <utility>

#include "endpoint/engine.h"
#include "protocol/limits.h"

namespace tensorferry::internal {
namespace {

// Past these, a receiver's further gaps merge into one that stands for any number.
constexpr std::size_t kMaxGapsForOne = protocol::kMaxWaitingMessages;
constexpr std::size_t kMaxGapsInAll = 2 * kMaxGapsForOne;
constexpr std::size_t kGapsAlwaysKept = 16;

constexpr std::size_t kMaxOwedReceivers = 4096;

}  // namespace

void SendOrder::Hold(std::uint64_t turn, const Destination& to,
                     std::shared_ptr<const protocol::MessageHeader> contents) {
  const std::uint64_t bytes = contents->DescriptorBytes();
  Held& queue = queues_.try_emplace(to.Key(), Held{to}).first->second;
  if (!queue.turns.emplace(turn, std::move(contents)).second) return;
  ++held_;
  held_descriptor_bytes_ += bytes;
}

void SendOrder::Release(std::uint64_t turn, const Destination& to) {
  const auto queue = queues_.find(to.Key());
  if (queue == queues_.end()) return;
  if (const auto released = queue->second.turns.extract(turn)) {
    --held_;
    held_descriptor_bytes_ -= released.mapped()->DescriptorBytes();
  }
  if (queue->second.turns.empty()) queues_.erase(queue);
}

bool SendOrder::HasCome(std::uint64_t turn, const Destination& to) const {
  if (queues_.empty()) return true;
  const std::string key = to.Key();
  const protocol::PeerId peer = to.Known(engine_);
  return std::none_of(queues_.begin(), queues_.end(), [&](const auto& entry) {
    const Held& queue = entry.second;
    return queue.turns.begin()->first < turn &&
           (entry.first == key || (peer != 0 && queue.to.Known(engine_) == peer));
  });
}

bool SendOrder::IsHeldBetween(const std::string& key, std::uint64_t after,
                              std::uint64_t before) const {
  const auto queue = queues_.find(key);
  if (queue == queues_.end()) return false;
  const auto next = queue->second.turns.upper_bound(after);
  return next != queue->second.turns.end() && next->first < before;
}

void SendOrder::OweGap(std::uint64_t turn, const Destination& to,
                       const protocol::MessageHeader& contents, const Error& error) {
  const std::string key = to.Key();
  if (owed_.size() >= kMaxOwedReceivers && !owed_.contains(key)) ForgetOldestReceiver();
  Owed& owed = owed_.try_emplace(key, Owed{to}).first->second;
  owed.last_failure = engine_.node().now();
  maybe_reachable_.insert(key);

  const std::size_t room = owed_gaps_ < kMaxGapsInAll ? kMaxGapsForOne : kGapsAlwaysKept;
  if (auto before = owed.gaps.lower_bound(turn);
      owed.gaps.size() >= room && before != owed.gaps.begin()) {
    --before;
    if (!IsHeldBetween(key, before->first, turn)) {
      before->second = {.error = error, .many = true};
      return;
    }
  }
  if (owed.gaps.emplace(turn, protocol::FailedSend{contents.request_id, contents.key, error})
          .second)
    ++owed_gaps_;
}

void SendOrder::ForgetOldestReceiver() {
  const auto oldest = std::ranges::min_element(
      owed_, {}, [](const auto& entry) { return entry.second.last_failure; });
  owed_gaps_ -= oldest->second.gaps.size();
  maybe_reachable_.erase(oldest->first);
  owed_.erase(oldest);
}

base::Time SendOrder::LastFailure(const Destination& to) const {
  const auto found = owed_.find(to.Key());
  return found != owed_.end() ? found->second.last_failure : base::Time::min();
}

void SendOrder::SendOwedGaps(bool closing) {
  protocol::Node& node = engine_.node();
  const std::uint64_t peer_events = engine_.directory().clock() + node.counts().connections;
  if (std::exchange(seen_peer_events_, peer_events) != peer_events || closing) {
    for (const auto& [key, owed] : owed_) maybe_reachable_.insert(key);
  }
  // The next gap of each, by turn, since two of them may turn out to mean one peer.
  std::multimap<std::uint64_t, std::string> next;
  for (const std::string& key : maybe_reachable_)
    next.emplace(owed_.at(key).gaps.begin()->first, key);

  while (!next.empty()) {
    const auto [turn, key] = *next.begin();
    next.erase(next.begin());
    Owed& owed = owed_.at(key);
    const protocol::PeerId peer = owed.to.Known(engine_);
    // A lost peer that wakes after our goodbye learns from it that something is missing.
    protocol::Session* session = closing ? node.Find(peer) : engine_.Usable(peer);
    if (session == nullptr) {
      maybe_reachable_.erase(key);
      continue;
    }
    if (!HasCome(turn, owed.to)) continue;
    if (!closing && session->credit().waiting().messages >= protocol::kMaxWaitingMessages) {
      session->RequestAck();
      continue;
    }
    node.Send(*session, owed.gaps.extract(turn).mapped());
    --owed_gaps_;
    if (!owed.gaps.empty()) {
      next.emplace(owed.gaps.begin()->first, key);
      continue;
    }
    maybe_reachable_.erase(key);
    owed_.erase(key);
  }
}

void SendOrder::GiveUp(const Error& error) {
  for (const auto& [key, queue] : std::exchange(queues_, {})) {
    for (const auto& [turn, contents] : queue.turns) OweGap(turn, queue.to, *contents, error);
  }
  held_ = held_descriptor_bytes_ = 0;
  SendOwedGaps(true);
}

}  // namespace tensorferry::internal
