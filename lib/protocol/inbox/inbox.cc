#include "protocol/inbox/inbox.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/hot_path.h"
#include "base/text.h"

namespace tensorferry::protocol {
namespace {

constexpr std::size_t kMaxSpareNodes = 4096;

}  // namespace

std::array<std::string_view, Inbox::kIndexes> Inbox::Terms(const InboundMessage& message) {
  return {message.header->request_id, message.header->key, message.sender->name};
}

const InboundMessage& Inbox::Add(InboundMessage&& message, Time now) {
  message.arrived = now;
  message.serial = ++last_serial_;
  if (message.gap) {
    while (!unindexed_.empty()) IndexOldest();
    return Insert(std::move(message))->message;
  }
  if (spare_.empty()) spare_.emplace_back();
  unindexed_.splice(unindexed_.end(), spare_, spare_.begin());
  bytes_ += message.header->layout.nbytes();
  unindexed_expiry_ = std::min(unindexed_expiry_, base::After(now, message.ttl));
  return unindexed_.back() = std::move(message);
}

TF_RARE_PATH void Inbox::IndexOldest() {
  bytes_ -= Insert(std::move(unindexed_.front()))->message.header->layout.nbytes();
  DropOldestUnindexed();
}

// It must have been moved from.
void Inbox::DropOldestUnindexed() {
  spare_.splice(spare_.begin(), unindexed_, unindexed_.begin());
  if (spare_.size() > kMaxSpareNodes) spare_.pop_back();
  if (unindexed_.empty()) unindexed_expiry_ = base::kNever;
}

// The first match is then the oldest that is unindexed.
InboundMessage* Inbox::FindUnindexed(const Filter& filter) {
  while (!unindexed_.empty() && !filter.Admits(unindexed_.front())) IndexOldest();
  return unindexed_.empty() ? nullptr : &unindexed_.front();
}

void Inbox::PutBack(InboundMessage message) { Insert(std::move(message)); }

// Every list is in the order of the serials.
TF_RARE_PATH Inbox::Place Inbox::Insert(InboundMessage&& message) {
  const std::uint64_t serial = message.serial;
  const auto older = [&](const Entry& entry) { return entry.message.serial < serial; };
  const auto place = entries_.emplace(
      std::find_if(entries_.rbegin(), entries_.rend(), older).base(), std::move(message));
  const auto terms = Terms(place->message);
  for (std::size_t i = 0; i < kIndexes; ++i) {
    auto found = indexes_[i].find(terms[i]);
    if (found == indexes_[i].end()) found = indexes_[i].emplace(terms[i], Queue()).first;
    Queue& queue = found->second;
    const auto previous =
        std::find_if(queue.rbegin(), queue.rend(), [&](Place other) { return older(*other); });
    place->in_index[i] = queue.insert(previous.base(), place);
  }
  const InboundMessage& added = place->message;
  if (added.gap) {
    AddGap(place);
  } else {
    bytes_ += added.header->layout.nbytes();
    place->in_expiry =
        by_expiry_.emplace_hint(by_expiry_.end(), base::After(added.arrived, added.ttl), place);
  }
  return place;
}

TF_RARE_PATH InboundMessage Inbox::Remove(Place place) {
  const auto terms = Terms(place->message);
  for (std::size_t i = 0; i < kIndexes; ++i) {
    const auto found = indexes_[i].find(terms[i]);
    found->second.erase(place->in_index[i]);
    if (found->second.empty()) indexes_[i].erase(found);
  }
  if (place->message.gap) {
    gaps_.erase(place->in_gaps);
  } else {
    by_expiry_.erase(place->in_expiry);
    bytes_ -= place->message.header->layout.nbytes();
  }
  InboundMessage message = std::move(place->message);
  entries_.erase(place);
  return message;
}

void Inbox::AddGap(Place place) {
  place->in_gaps = gaps_.insert(gaps_.end(), place);
  if (gaps_.size() > kMaxGaps) merged_.Add(Remove(gaps_.front()));
}

TF_RARE_PATH std::optional<Inbox::Place> Inbox::Find(const Filter& filter) {
  const std::array terms = {filter.request_id, filter.key, filter.sender_name};
  const Queue* shortest = nullptr;
  for (std::size_t i = 0; i < kIndexes; ++i) {
    const auto& term = terms[i];
    if (!term) continue;
    const auto found = indexes_[i].find(*term);
    if (found == indexes_[i].end()) return std::nullopt;
    if (shortest == nullptr || found->second.size() < shortest->size()) shortest = &found->second;
  }
  if (shortest != nullptr) {
    for (const Place& place : *shortest) {
      if (filter.Admits(place->message)) return place;
    }
    return std::nullopt;
  }
  for (auto place = entries_.begin(); place != entries_.end(); ++place) {
    if (filter.Admits(place->message)) return place;
  }
  return std::nullopt;
}

const InboundMessage* Inbox::Peek(const Filter& filter) {
  const auto place = Find(filter);
  return place ? &(*place)->message : FindUnindexed(filter);
}

std::optional<InboundMessage> Inbox::Take(const Filter& filter) {
  if (!merged_.empty()) {
    if (auto gap = merged_.Take(filter)) return gap;
  }
  if (const auto place = entries_.empty() ? std::nullopt : Find(filter)) return Remove(*place);
  return TakeUnindexed(filter);
}

std::optional<InboundMessage> Inbox::TakeUnindexed(const Filter& filter) {
  std::optional<InboundMessage> taken;
  if (InboundMessage* const found = FindUnindexed(filter)) {
    bytes_ -= found->header->layout.nbytes();
    taken.emplace(std::move(*found));
    DropOldestUnindexed();
  }
  return taken;
}

std::vector<InboundMessage> Inbox::TakeRequest(std::string_view request_id) {
  std::vector<InboundMessage> messages;
  while (auto message = Take({.request_id = request_id})) messages.push_back(std::move(*message));
  return messages;
}

void Inbox::ForEachMessage(const std::function<void(const InboundMessage&)>& visit) const {
  for (const Entry& entry : entries_) {
    if (!entry.message.gap) visit(entry.message);
  }
  for (const InboundMessage& message : unindexed_) visit(message);
}

void Inbox::Expire(Time now, const std::function<void(InboundMessage&)>& expire) {
  while (unindexed_expiry_ <= now) IndexOldest();
  while (next_expiry() <= now) {
    const auto place = by_expiry_.begin()->second;
    by_expiry_.erase(by_expiry_.begin());
    bytes_ -= place->message.header->layout.nbytes();
    expire(place->message);
    TF_CHECK(place->message.gap.has_value());
    AddGap(place);
  }
}

std::string Inbox::Describe() const {
  if (messages() == 0) return "the inbox is empty";
  constexpr std::size_t kShown = 5;
  std::string text = fmt::format("the inbox holds {}", messages());
  std::size_t shown = 0;
  const auto show = [&](const InboundMessage& message) {
    text += fmt::format("{} {} from {}", shown++ == 0 ? ":" : ";", message.header->Describe(),
                        base::Quote(message.sender->name));
  };
  for (auto next = by_expiry_.begin(); next != by_expiry_.end() && shown < kShown; ++next)
    show(next->second->message);
  for (auto next = unindexed_.begin(); next != unindexed_.end() && shown < kShown; ++next)
    show(*next);
  return shown < messages() ? text + "; ..." : text;
}

}  // namespace tensorferry::protocol
