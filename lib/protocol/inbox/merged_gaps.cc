#include "protocol/inbox/merged_gaps.h"

#include <fmt/core.h>

#include <utility>

#include "base/hot_path.h"
#include "base/text.h"

namespace tensorferry::protocol {

std::uint64_t MergedGaps::Hash(const Sender& sender, const Filter& filter) {
  const std::int64_t request_size = filter.request_id ? std::ssize(*filter.request_id) : -1;
  return std::hash<std::string>()(fmt::format("{} {} {}{}", sender.salt, request_size,
                                              filter.request_id.value_or(""),
                                              filter.key.value_or("")));
}

void MergedGaps::Add(const InboundMessage& gap) {
  const bool has_own = senders_.size() < kMaxSenders || senders_.contains(gap.sender->name);
  Sender& sender = senders_[has_own ? gap.sender->name : ""];
  if (sender.count == 0) sender = {gap.sender, ++last_salt_};
  ++sender.count;

  if (newer_.size() >= kHashesKept) older_ = std::exchange(newer_, {});
  const MessageHeader& header = *gap.header;
  newer_.insert(Hash(sender, {.request_id = header.request_id}));
  if (header.key.empty()) return;
  newer_.insert(Hash(sender, {.key = header.key}));
  newer_.insert(Hash(sender, {.request_id = header.request_id, .key = header.key}));
}

TF_RARE_PATH std::optional<InboundMessage> MergedGaps::Take(const Filter& filter) {
  for (auto it = senders_.begin(); it != senders_.end(); ++it) {
    const auto& [name, sender] = *it;
    if (!name.empty() && !filter.Admits(*sender.peer)) continue;
    if (filter.NamesRequestOrKey()) {
      const std::uint64_t hash = Hash(sender, filter);
      if (newer_.erase(hash) + older_.erase(hash) == 0) continue;
    }
    InboundMessage gap = filter.Gap(
        sender.peer,
        Expired(fmt::format(
            "{} messages from {} expired or were lost unread{}: too many to report one by one",
            sender.count, name.empty() ? "several senders" : base::Quote(name),
            filter.NamesRequestOrKey() ? ", some of them of this request or key" : "")));
    if (!filter.NamesRequestOrKey()) senders_.erase(it);
    if (senders_.empty()) *this = {};
    return gap;
  }
  return std::nullopt;
}

}  // namespace tensorferry::protocol
