#include "protocol/inbox.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/text.h"

namespace tensorferry::protocol {
namespace {

constexpr std::size_t kMaxMergedSenders = 1024;

bool Matches(const Filter& filter, const Letter& letter) {
  const Contents& contents = *letter.parcel.contents;
  return (!filter.request_id || *filter.request_id == contents.request_id) &&
         (!filter.key || *filter.key == contents.key) &&
         (!filter.sender_name || *filter.sender_name == letter.sender->name) &&
         (!filter.sender || filter.sender(*letter.sender));
}

}  // namespace

std::array<std::string_view, Inbox::kIndexes> Inbox::Terms(const Letter& letter) {
  return {letter.parcel.contents->request_id, letter.parcel.contents->key, letter.sender->name};
}

void Inbox::Add(Letter letter, Time now) {
  const auto place = Insert(entries_.end(), std::move(letter));
  if (place->letter.gap) return AddGap(place);
  bytes_ += place->letter.parcel.contents->layout.nbytes();
  place->in_expiry =
      by_expiry_.emplace_hint(by_expiry_.end(), base::After(now, place->letter.ttl), place);
}

// `before` is either end of the inbox.
Inbox::Place Inbox::Insert(Place before, Letter letter) {
  const bool last = before == entries_.end();
  const auto place = entries_.insert(before, Entry{.letter = std::move(letter)});
  const auto terms = Terms(place->letter);
  for (std::size_t i = 0; i < kIndexes; ++i) {
    auto found = indexes_[i].find(terms[i]);
    if (found == indexes_[i].end()) found = indexes_[i].emplace(terms[i], Queue()).first;
    Queue& queue = found->second;
    place->in_index[i] = queue.insert(last ? queue.end() : queue.begin(), place);
  }
  return place;
}

Letter Inbox::Remove(Place place) {
  const auto terms = Terms(place->letter);
  for (std::size_t i = 0; i < kIndexes; ++i) {
    const auto found = indexes_[i].find(terms[i]);
    found->second.erase(place->in_index[i]);
    if (found->second.empty()) indexes_[i].erase(found);
  }
  if (place->merged != 0) {
    merged_by_sender_.erase(place->letter.sender->name);
    place->letter.gap = Expired(fmt::format(
        "{} messages from {} expired or were lost unread: too many to report one by one",
        place->merged, base::Quote(place->letter.sender->name)));
  } else if (place->letter.gap) {
    gaps_.erase(place->in_gaps);
  } else {
    by_expiry_.erase(place->in_expiry);
    bytes_ -= place->letter.parcel.contents->layout.nbytes();
  }
  Letter letter = std::move(place->letter);
  entries_.erase(place);
  return letter;
}

void Inbox::AddGap(Place place) {
  place->in_gaps = gaps_.insert(gaps_.end(), place);
  if (gaps_.size() <= kMaxGaps) return;

  Letter oldest = Remove(gaps_.front());
  auto merged = merged_by_sender_.find(oldest.sender->name);
  if (merged == merged_by_sender_.end()) {
    if (merged_by_sender_.size() >= kMaxMergedSenders) Remove(merged_by_sender_.begin()->second);
    oldest.parcel.contents = std::make_shared<Contents>();
    const auto first = Insert(entries_.begin(), std::move(oldest));
    merged = merged_by_sender_.emplace(first->letter.sender->name, first).first;
  }
  ++merged->second->merged;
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
      if (Matches(filter, place->letter)) return place;
    }
    return std::nullopt;
  }
  for (auto place = entries_.begin(); place != entries_.end(); ++place) {
    if (Matches(filter, place->letter)) return place;
  }
  return std::nullopt;
}

std::optional<Letter> Inbox::Take(const Filter& filter) {
  const auto place = entries_.empty() ? std::nullopt : Find(filter);
  if (!place) return std::nullopt;
  return Remove(*place);
}

std::vector<Letter> Inbox::TakeRequest(std::string_view request_id) {
  std::vector<Letter> letters;
  while (auto letter = Take({.request_id = request_id})) letters.push_back(std::move(*letter));
  return letters;
}

void Inbox::Expire(Time now, const std::function<void(Letter&)>& expire) {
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
