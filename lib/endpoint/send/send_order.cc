#include "endpoint/send/send_order.h"

#include <algorithm>
#include <utility>

#include "protocol/limits.h"

namespace tensorferry::internal {
namespace {

// Past these, a receiver's further gaps merge into one that stands for any number.
constexpr std::size_t kMaxGapsForOne = protocol::kMaxWaitingMessages;
constexpr std::size_t kMaxGapsInAll = 2 * kMaxGapsForOne;
constexpr std::size_t kGapsAlwaysKept = 16;

constexpr std::size_t kMaxOwedReceivers = 4096;

// A receiver that starts late may never dial us, so a few of those that are owed gaps are dialled
// this often, in rotation.
constexpr Duration kDialInterval = std::chrono::seconds(1);
constexpr std::size_t kMaxDialsAtOnce = 16;

std::uint64_t DescriptorBytes(const HeldSends::Send& send) {
  return send.leaves_gap ? send.header->DescriptorBytes() : 0;
}

}  // namespace

void SendOrder::Hold(std::uint64_t position, const Destination& to, HeldSends::Send send) {
  const std::uint64_t bytes = DescriptorBytes(send);
  Held& queue = queues_.try_emplace(to.Key(), Held{to}).first->second;
  if (!queue.sends.Add(position, std::move(send), sessions_.now())) return;
  ++held_;
  held_descriptor_bytes_ += bytes;
}

HeldSends* SendOrder::Find(const Destination& to) {
  const auto queue = queues_.find(to.Key());
  return queue != queues_.end() ? &queue->second.sends : nullptr;
}

void SendOrder::OnCredit(std::uint64_t position, const Destination& to) {
  if (HeldSends* sends = Find(to)) sends->OnCredit(position);
}

void SendOrder::OnRoom(std::uint64_t position, const Destination& to) {
  if (HeldSends* sends = Find(to)) sends->OnRoom(position, sessions_.now());
}

void SendOrder::Release(std::uint64_t position, const Destination& to) {
  HeldSends* sends = Find(to);
  if (sends == nullptr || !sends->all().contains(position)) return;
  --held_;
  held_descriptor_bytes_ -= DescriptorBytes(sends->all().at(position));
  sends->Remove(position, sessions_.now());
  if (sends->all().empty()) queues_.erase(to.Key());
}

HeldSends::Ahead SendOrder::AheadOf(std::uint64_t position, const Destination& to,
                                    const std::string& request_id) const {
  HeldSends::Ahead ahead;
  if (queues_.empty()) return ahead;
  const std::string key = to.Key();
  const protocol::PeerId peer = finder_.Known(to);
  for (const auto& [other, queue] : queues_) {
    if (queue.sends.all().begin()->first >= position) continue;
    if (other == key || (peer != 0 && finder_.Known(queue.to) == peer))
      queue.sends.AddTo(ahead, position, request_id);
  }
  return ahead;
}

bool SendOrder::IsBehindGap(std::uint64_t position, const Destination& to) const {
  if (maybe_reachable_.empty()) return false;
  const protocol::PeerId peer = finder_.Known(to);
  return peer != 0 && std::ranges::any_of(maybe_reachable_, [&](const std::string& key) {
           const Owed& owed = owed_.at(key);
           return owed.gaps.begin()->first < position && finder_.Known(owed.to) == peer;
         });
}

bool SendOrder::IsHeldBetween(const std::string& key, std::uint64_t after,
                              std::uint64_t before) const {
  const auto queue = queues_.find(key);
  if (queue == queues_.end()) return false;
  const auto next = queue->second.sends.all().upper_bound(after);
  return next != queue->second.sends.all().end() && next->first < before;
}

void SendOrder::OweGap(std::uint64_t position, const Destination& to,
                       const protocol::MessageHeader& header, const Error& error) {
  const std::string key = to.Key();
  if (owed_.size() >= kMaxOwedReceivers && !owed_.contains(key)) {
    const auto age = [](const auto& entry) { return entry.second.last_failure; };
    Forget(std::string(std::ranges::min_element(owed_, {}, age)->first));
  }
  Owed& owed = owed_.try_emplace(key, Owed{to}).first->second;
  owed.last_failure = sessions_.now();
  maybe_reachable_.insert(key);
  next_dial_ = std::min(next_dial_, owed.last_failure + kDialInterval);

  const std::size_t room = owed_gaps_ < kMaxGapsInAll ? kMaxGapsForOne : kGapsAlwaysKept;
  if (auto before = owed.gaps.lower_bound(position);
      owed.gaps.size() >= room && before != owed.gaps.begin()) {
    --before;
    if (!IsHeldBetween(key, before->first, position)) {
      before->second = {.error = error, .many = true};
      return;
    }
  }
  if (owed.gaps.emplace(position, protocol::FailedSend{header.request_id, header.key, error})
          .second)
    ++owed_gaps_;
}

void SendOrder::Forget(const std::string& key) {
  owed_gaps_ -= owed_.at(key).gaps.size();
  maybe_reachable_.erase(key);
  owed_.erase(key);
}

base::Time SendOrder::LastFailure(const Destination& to) const {
  const auto found = owed_.find(to.Key());
  return found != owed_.end() ? found->second.last_failure : base::Time::min();
}

base::Time SendOrder::SendOrDial() {
  SendOwedGaps(false);
  if (sessions_.now() >= next_dial_) DialOwedReceivers();
  return next_dial_;
}

// After `ttl` the message would have expired anyway, so its gap then waits for the two to meet.
void SendOrder::DialOwedReceivers() {
  next_dial_ = base::kNever;
  std::size_t dials = 0;
  auto next = owed_.upper_bound(last_dialled_);
  for (std::size_t left = owed_.size(); left > 0 && dials < kMaxDialsAtOnce; --left) {
    if (next == owed_.end()) next = owed_.begin();
    const auto& [key, owed] = *next++;
    if (sessions_.now() - owed.last_failure > state_.config.ttl) continue;
    next_dial_ = sessions_.now() + kDialInterval;
    last_dialled_ = key;
    ++dials;
    try {
      if (!finder_.IsAbsent(owed.to)) finder_.Reach(owed.to);
    } catch (const Error&) {
      // That very instance has gone, or the address can never be dialled with these settings.
      if (sessions_.Find(finder_.Known(owed.to)) == nullptr) Forget(std::string(key));
    }
  }
}

// Returns whether it sent any.
bool SendOrder::SendOwedGaps(bool closing) {
  const std::size_t before = owed_gaps_;
  const std::uint64_t peer_events = peers_.clock() + sessions_.connections();
  if (std::exchange(seen_peer_events_, peer_events) != peer_events || closing) {
    for (const auto& [key, owed] : owed_) maybe_reachable_.insert(key);
  }
  // The next gap of each, by position, since two of them may turn out to mean one peer.
  std::multimap<std::uint64_t, std::string> next;
  for (const std::string& key : maybe_reachable_)
    next.emplace(owed_.at(key).gaps.begin()->first, key);

  while (!next.empty()) {
    const auto [position, key] = *next.begin();
    next.erase(next.begin());
    Owed& owed = owed_.at(key);
    const protocol::PeerId peer = finder_.Known(owed.to);
    // A lost peer that wakes after our goodbye learns from it that something is missing.
    protocol::Session* session = closing ? sessions_.Find(peer) : finder_.Usable(peer);
    if (session == nullptr) {
      maybe_reachable_.erase(key);
      continue;
    }
    const protocol::FailedSend& gap = owed.gaps.begin()->second;
    const HeldSends::Ahead ahead = AheadOf(position, owed.to, gap.request_id);
    if ((gap.many ? ahead.any : ahead.of_request) || IsBehindGap(position, owed.to)) continue;
    if (!closing &&
        session->outbox().credit().waiting().messages >= protocol::kMaxWaitingMessages) {
      session->RequestAck();
      continue;
    }
    requests_.Send(*session, owed.gaps.extract(position).mapped());
    --owed_gaps_;
    if (!owed.gaps.empty()) {
      next.emplace(owed.gaps.begin()->first, key);
      continue;
    }
    Forget(key);
  }
  return owed_gaps_ != before;
}

bool SendOrder::GiveUp(const Error& error) {
  for (const auto& [key, queue] : std::exchange(queues_, {})) {
    for (const auto& [position, send] : queue.sends.all()) {
      if (send.leaves_gap) OweGap(position, queue.to, *send.header, error);
    }
  }
  held_ = held_descriptor_bytes_ = 0;
  return SendOwedGaps(true);
}

}  // namespace tensorferry::internal
