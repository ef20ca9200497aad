#include "simulation/model/ledger.h"

#include <algorithm>

namespace tensorferry::simulation {

protocol::OnOutcome Ledger::OnSent(PeerId sender, PeerId receiver,
                                   const protocol::OutboundMessage& message) {
  Stream& stream = streams_[{sender, receiver}];
  const protocol::MessageHeader& header = *message.header;
  stream.push_back({header.request_id, header.key, message.ttl, ++clock_});
  return [this, &stream, index = stream.size() - 1](const std::optional<Error>& failure) {
    Decide(stream[index], failure);
  };
}

void Ledger::OnPosted(PeerId sender, const protocol::EntryId& entry) {
  streams_[{sender, entry.peer}].back().entry = entry;
}

void Ledger::OnFailed(PeerId sender, PeerId receiver, const protocol::MessageHeader& header) {
  world_.Trace("message {} of request '{}' fails before it is posted to {}", header.key,
               header.request_id, receiver);
  world_.Count("accepted send that failed");
  streams_[{sender, receiver}].push_back({.request_id = header.request_id,
                                          .key = header.key,
                                          .sent_at = ++clock_,
                                          .outcome = Outcome::kRefused});
}

void Ledger::OnUnknownLoss(PeerId receiver, Duration ttl) {
  unknown_losses_[receiver][++clock_] = world_.now() + ttl;
}

void Ledger::OnClosing(PeerId receiver) {
  for (auto& [ends, stream] : streams_) {
    if (ends.second != receiver) continue;
    for (Record& record : stream) {
      record.unread_and_unreported = record.arrived_at > UnwantedAt(receiver, record) &&
                                     !record.taken && world_.now() < record.expires;
    }
  }
}

void Ledger::OnLateFailure(PeerId sender, const protocol::EntryId& entry) {
  for (Record& record : streams_[{sender, entry.peer}]) {
    if (record.entry != entry && entry.seq != 0) continue;
    world_.Require(entry.seq == 0 || record.unread_and_unreported,
                   "message {} is said to be unread, and is not", record.key);
    record.unread_and_unreported = false;
  }
}

void Ledger::OnGoodbye(PeerId sender, PeerId receiver, std::uint64_t epoch) {
  for (const Record& record : StreamOf(sender, receiver)) {
    world_.Require(!record.unread_and_unreported || record.entry.epoch != epoch ||
                       record.outcome != Outcome::kDelivered,
                   "promise 2: {} closed without reading message {}, and {} was not told", receiver,
                   record.key, sender);
  }
}

void Ledger::Decide(Record& record, const std::optional<Error>& failure) {
  world_.Trace("message {} ends: {}", record.key, failure ? failure->what() : "delivered");
  world_.Count(failure ? ToString(failure->code()) : "delivered");
  world_.Require(record.outcome == Outcome::kPending, "promise 2: message {} has two outcomes",
                 record.key);
  if (!failure) {
    record.outcome = Outcome::kDelivered;
    world_.Require(record.arrived_at != 0,
                   "promise 2: message {} is said to be delivered, and is not", record.key);
  } else if (failure->code() == ErrorCode::kPeerLost) {
    record.outcome = Outcome::kUnknown;
  } else {
    record.outcome = Outcome::kRefused;
    world_.Require(record.arrived_at == 0, "promise 2: message {} was delivered, and failed: {}",
                   record.key, failure->what());
  }
}

const Ledger::Stream& Ledger::StreamOf(PeerId sender, PeerId receiver) const {
  static const Stream kEmpty;
  const auto found = streams_.find({sender, receiver});
  return found == streams_.end() ? kEmpty : found->second;
}

Ledger::Record* Ledger::Find(PeerId receiver, const protocol::InboundMessage& message) {
  const protocol::MessageHeader& header = *message.header;
  for (Record& record : streams_[{message.sender->instance, receiver}]) {
    if (record.key == header.key && record.request_id == header.request_id) return &record;
  }
  world_.Require(false, "promise 2: {} got {}, which was not sent to it", receiver,
                 header.Describe());
  return nullptr;
}

void Ledger::OnArrived(PeerId receiver, const protocol::InboundMessage& message) {
  Record* record = Find(receiver, message);
  if (record == nullptr) return;
  world_.Require(record->arrived_at == 0 && !record->taken,
                 "promise 2: message {} reached {} twice", record->key, receiver);
  world_.Require(record->outcome != Outcome::kRefused,
                 "promise 2: message {} failed, and was then delivered", record->key);
  for (const Record& other : StreamOf(message.sender->instance, receiver)) {
    if (other.sent_at <= record->sent_at || other.arrived_at == 0) continue;
    world_.Count("message overtaken");
    world_.Require(other.request_id != record->request_id,
                   "promise 2: message {} reached {} after {}", record->key, receiver, other.key);
  }
  record->arrived_at = ++clock_;
  record->expires = world_.now() + record->ttl;
}

void Ledger::OnTaken(PeerId receiver, const protocol::InboundMessage& message) {
  const PeerId sender = message.sender->instance;
  if (message.gap && message.header->key.empty()) {
    const std::string& request_id = message.header->request_id;
    world_.Require(message.many || !unknown_losses_[receiver].empty(),
                   "promise 2: {} found a gap that stands for no message of {}", receiver, sender);
    world_.Count(message.many ? "gap of unknown size" : "gap of unknown size, for one request");
    for (Record& record : streams_[{sender, receiver}]) {
      if (message.many || record.request_id == request_id)
        record.maybe_lost = record.arrived_at == 0;
    }
    return;
  }
  Record* record = Find(receiver, message);
  if (record == nullptr) return;
  world_.Require(!record->taken, "promise 2: {} took message {} twice", receiver, record->key);
  if (record->arrived_at == 0) {
    world_.Count("gap of a lost message");
    world_.Require(message.gap.has_value(), "promise 2: message {} never arrived", record->key);
  } else {
    const bool expired = world_.now() >= record->expires;
    if (expired) world_.Count("gap of an expired message");
    world_.Require(
        expired ? message.gap && message.gap->code() == ErrorCode::kExpired : !message.gap,
        "promise 2: message {} and its TTL disagree", record->key);
    world_.Require(record->arrived_at > UnwantedAt(receiver, *record),
                   "promise 2: message {} outlived a cancel or a discard", record->key);
  }
  CheckPlace(sender, receiver, *record, message.arrived);
  record->taken = true;
}

void Ledger::CheckPlace(PeerId sender, PeerId receiver, const Record& record, Time arrived) {
  for (const Record& other : StreamOf(sender, receiver)) {
    if (other.request_id != record.request_id) continue;
    // A request that has been idle for `ttl` since an unknown loss counts as a new one.
    const auto loss = unknown_losses_[receiver].upper_bound(other.sent_at);
    const bool forgotten =
        other.arrived_at == 0 && loss != unknown_losses_[receiver].end() && loss->second < arrived;
    world_.Require(other.sent_at >= record.sent_at || forgotten || IsAccountedFor(receiver, other),
                   "promise 2: a silent gap: {} took message {}, and has heard nothing of {}",
                   receiver, record.key, other.key);
    world_.Require(other.sent_at <= record.sent_at || !other.taken,
                   "promise 2: {} took message {} after {}", receiver, record.key, other.key);
  }
}

void Ledger::OnUnwanted(PeerId receiver, const std::string& request_id) {
  unwanted_at_[{receiver, request_id}] = ++clock_;
}

std::uint64_t Ledger::UnwantedAt(PeerId receiver, const Record& record) const {
  const auto found = unwanted_at_.find({receiver, record.request_id});
  return found == unwanted_at_.end() ? 0 : found->second;
}

bool Ledger::IsAccountedFor(PeerId receiver, const Record& record) const {
  if (record.taken || (record.maybe_lost && record.arrived_at == 0)) return true;
  return std::max(record.sent_at, record.arrived_at) < UnwantedAt(receiver, record);
}

bool Ledger::AllDecided(PeerId sender) const {
  for (const auto& [ends, stream] : streams_) {
    if (ends.first != sender) continue;
    for (const Record& record : stream) {
      if (record.outcome == Outcome::kPending) return false;
    }
  }
  return true;
}

bool Ledger::AllAccountedFor(PeerId sender, PeerId receiver) const {
  const Stream& stream = StreamOf(sender, receiver);
  return std::all_of(stream.begin(), stream.end(),
                     [&](const Record& record) { return IsAccountedFor(receiver, record); });
}

bool Ledger::LastWasDelivered(PeerId sender, PeerId receiver) const {
  const Stream& stream = StreamOf(sender, receiver);
  return !stream.empty() && stream.back().outcome == Outcome::kDelivered;
}

}  // namespace tensorferry::simulation
