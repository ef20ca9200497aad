#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "protocol/inbox/filter.h"
#include "protocol/inbox/merged_gaps.h"
#include "protocol/messages.h"

namespace tensorferry::protocol {

// The messages that wait for Recv, oldest first, with each gap in its message's place.
// Most are taken in the order in which they came, so a message is indexed only once a receive has
// looked past it.
class Inbox {
 public:
  // Nobody may ever come for a gap, so past this many the oldest are merged.
  static constexpr std::size_t kMaxGaps = 65536;

  const InboundMessage& Add(InboundMessage&& message, Time now);
  // Returns a message that was taken to its place, with the time that it had left.
  void PutBack(InboundMessage message);

  // Removes the oldest match. Its cost does not depend on how many other requests are waiting.
  std::optional<InboundMessage> Take(const Filter& filter);
  // The oldest match, apart from merged gaps, or null.
  const InboundMessage* Peek(const Filter& filter);

  // Removes a request's messages and gaps.
  std::vector<InboundMessage> TakeRequest(std::string_view request_id);

  void ForEachMessage(const std::function<void(const InboundMessage&)>& visit) const;

  // Calls `expire` on each message whose TTL has passed. It must turn the message into a gap.
  void Expire(Time now, const std::function<void(InboundMessage&)>& expire);
  // It may be too early, but never too late.
  Time next_expiry() const {
    return std::min(unindexed_expiry_,
                    by_expiry_.empty() ? base::kNever : by_expiry_.begin()->first);
  }

  // "3 messages are waiting, of requests 'a', 'b'", for a timeout's error.
  std::string Describe() const;

  bool empty() const { return entries_.empty() && unindexed_.empty() && merged_.empty(); }
  std::size_t messages() const { return by_expiry_.size() + unindexed_.size(); }
  std::uint64_t bytes() const { return bytes_; }

 private:
  struct Entry;
  using Place = std::list<Entry>::iterator;
  using Queue = std::list<Place>;

  struct TextHash : std::hash<std::string_view> {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
  };
  using Index = std::unordered_map<std::string, Queue, TextHash, std::equal_to<>>;
  static constexpr std::size_t kIndexes = 3;  // Request, key and sender's name.

  struct Entry {
    explicit Entry(InboundMessage&& added) : message(std::move(added)) {}

    InboundMessage message;
    std::array<Queue::iterator, kIndexes> in_index;
    std::multimap<Time, Place>::iterator in_expiry;  // Of a message.
    Queue::iterator in_gaps;                         // Of a gap.
  };

  static std::array<std::string_view, kIndexes> Terms(const InboundMessage& message);
  Place Insert(InboundMessage&& message);
  InboundMessage Remove(Place place);
  void AddGap(Place place);
  std::optional<Place> Find(const Filter& filter);
  InboundMessage* FindUnindexed(const Filter& filter);
  std::optional<InboundMessage> TakeUnindexed(const Filter& filter);
  void IndexOldest();
  void DropOldestUnindexed();

  std::list<InboundMessage> unindexed_;  // Newer than all of `entries_`, and never gaps.
  std::list<InboundMessage> spare_;      // Nodes for it, moved from.
  Time unindexed_expiry_ = base::kNever;
  std::list<Entry> entries_;
  std::array<Index, kIndexes> indexes_;
  std::multimap<Time, Place> by_expiry_;
  Queue gaps_;
  MergedGaps merged_;
  std::uint64_t last_serial_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace tensorferry::protocol
