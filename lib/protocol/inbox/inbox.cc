#include "protocol/inbox/inbox.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/text.h"

namespace tensorferry::protocol {

std::array<std::string_view, Inbox::kIndexes> Inbox::Terms(const InboundMessage& letter) {
  return {letter.parcel.contents->request_id, letter.parcel.contents->key, letter.sender->name};
}

const InboundMessage& Inbox::Add(InboundMessage letter, Time now) {
  letter.arrived = now;
  letter.serial = ++last_serial_;
  return Insert(std::move(letter))->letter;
}

void Inbox::PutBack(InboundMessage letter) { Insert(std::move(letter)); }

// Every list is in the order of the serials.
Inbox::Place Inbox::Insert(InboundMessage letter) {
  const std::uint64_t serial = letter.serial;
  const auto older = [&](const Entry& entry) { return entry.letter.serial < serial; };
  const auto place = entries_.insert(std::find_if(entries_.rbegin(), entries_.rend(), older).base(),
                                     Entry{.letter = std::move(letter)});
  const auto terms = Terms(place->letter);
  for (std::size_t i = 0; i < kIndexes; ++i) {
    auto found = indexes_[i].find(terms[i]);
    if (found == indexes_[i].end()) found = indexes_[i].emplace(terms[i], Queue()).first;
    Queue& queue = found->second;
    const auto previous =
        std::find_if(queue.rbegin(), queue.rend(), [&](Place other) { return older(*other); });
    place->in_index[i] = queue.insert(previous.base(), place);
  }
  const InboundMessage& added = place->letter;
  if (added.gap) {
    AddGap(place);
  } else {
    bytes_ += added.parcel.contents->layout.nbytes();
    place->in_expiry =
        by_expiry_.emplace_hint(by_expiry_.end(), base::After(added.arrived, added.ttl), place);
  }
  return place;
}

InboundMessage Inbox::Remove(Place place) {
  const auto terms = Terms(place->letter);
  for (std::size_t i = 0; i < kIndexes; ++i) {
    const auto found = indexes_[i].find(terms[i]);
    found->second.erase(place->in_index[i]);
    if (found->second.empty()) indexes_[i].erase(found);
  }
  if (place->letter.gap) {
    gaps_.erase(place->in_gaps);
  } else {
    by_expiry_.erase(place->in_expiry);
    bytes_ -= place->letter.parcel.contents->layout.nbytes();
  }
  InboundMessage letter = std::move(place->letter);
  entries_.erase(place);
  return letter;
}

void Inbox::AddGap(Place place) {
  place->in_gaps = gaps_.insert(gaps_.end(), place);
  if (gaps_.size() > kMaxGaps) merged_.Add(Remove(gaps_.front()));
}

std::optional<Inbox::Place> Inbox::Find(const Filter& filter) {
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
      if (filter.Admits(place->letter)) return place;
    }
    return std::nullopt;
  }
  for (auto place = entries_.begin(); place != entries_.end(); ++place) {
    if (filter.Admits(place->letter)) return place;
  }
  return std::nullopt;
}

const InboundMessage* Inbox::Peek(const Filter& filter) {
  const auto place = Find(filter);
  return place ? &(*place)->letter : nullptr;
}

std::optional<InboundMessage> Inbox::Take(const Filter& filter) {
  if (!merged_.empty()) {
    if (auto gap = merged_.Take(filter)) return gap;
  }
  const auto place = entries_.empty() ? std::nullopt : Find(filter);
  if (!place) return std::nullopt;
  return Remove(*place);
}

std::vector<InboundMessage> Inbox::TakeRequest(std::string_view request_id) {
  std::vector<InboundMessage> letters;
  while (auto letter = Take({.request_id = request_id})) letters.push_back(std::move(*letter));
  return letters;
}

void Inbox::ForEachMessage(const std::function<void(const InboundMessage&)>& visit) const {
  for (const Entry& entry : entries_) {
    if (!entry.letter.gap) visit(entry.letter);
  }
}

void Inbox::Expire(Time now, const std::function<void(InboundMessage&)>& expire) {
  while (next_expiry() <= now) {
    const auto place = by_expiry_.begin()->second;
    by_expiry_.erase(by_expiry_.begin());
    bytes_ -= place->letter.parcel.contents->layout.nbytes();
    expire(place->letter);
    TF_CHECK(place->letter.gap.has_value());
    AddGap(place);
  }
}

std::string Inbox::Describe() const {
  if (by_expiry_.empty()) return "the inbox is empty";
  constexpr std::size_t kShown = 5;
  std::string text = fmt::format("the inbox holds {}", by_expiry_.size());
  std::size_t shown = 0;
  for (const auto& [expiry, place] : by_expiry_) {
    if (shown == kShown) return text + "; ...";
    text += fmt::format("{} {} from {}", shown++ == 0 ? ":" : ";",
                        place->letter.parcel.contents->Describe(),
                        base::Quote(place->letter.sender->name));
  }
  return text;
}

}  // namespace tensorferry::protocol
