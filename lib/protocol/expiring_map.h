#pragma once

#include <cstddef>
#include <iterator>
#include <list>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "base/clock.h"
#include "base/hot_path.h"

namespace tensorferry::protocol {

// A table that forgets: an entry goes `ttl` after it was last touched, or sooner if the table is
// full.
template <typename Value>
class ExpiringMap {
 public:
  ExpiringMap(std::size_t capacity, Duration ttl) : capacity_(capacity), ttl_(ttl) {}

  // The entry for `key`, made if need be, with its time restarted.
  Value& Touch(std::string_view key, base::Time now) {
    if (by_age_.empty() || by_age_.back().key != key) {
      const Place place = expected_ && (*expected_)->key == key ? *expected_ : FindOrAdd(key);
      const auto next = std::next(place);
      expected_ = next != by_age_.end() ? std::optional(next) : std::nullopt;
      by_age_.splice(by_age_.end(), by_age_, place);
    }
    by_age_.back().expires = base::After(now, ttl_);
    return by_age_.back().value;
  }

  Value* Find(std::string_view key) const {
    const auto found = index_.find(key);
    return found == index_.end() ? nullptr : &found->second->value;
  }

  void Erase(std::string_view key) {
    const auto found = index_.extract(key);
    if (!found) return;
    if (expected_ == found.mapped()) expected_.reset();
    by_age_.erase(found.mapped());
  }

  void Expire(base::Time now) {
    while (next_expiry() <= now) Erase(by_age_.front().key);
  }

  base::Time next_expiry() const {
    return by_age_.empty() ? base::kNever : by_age_.front().expires;
  }
  std::size_t size() const { return index_.size(); }

 private:
  struct Entry {
    std::string key;
    Value value{};
    base::Time expires;
  };

  using Place = typename std::list<Entry>::iterator;

  TF_RARE_PATH Place FindOrAdd(std::string_view key) {
    if (const auto found = index_.find(key); found != index_.end()) return found->second;
    if (index_.size() >= capacity_) Erase(by_age_.front().key);
    const auto added = by_age_.insert(by_age_.end(), Entry{.key = std::string(key)});
    index_.emplace(added->key, added);
    return added;
  }

  std::size_t capacity_;
  Duration ttl_;
  std::list<Entry> by_age_;
  std::unordered_map<std::string_view, Place> index_;
  // What followed the last key the time before. A batch of requests comes in the same order each
  // step.
  std::optional<Place> expected_;
};

}  // namespace tensorferry::protocol
