#include "endpoint/send/held_sends.h"

#include <algorithm>
#include <utility>

#include "channel/embedded/embedded_channel.h"

namespace tensorferry::internal {

bool HeldSends::Add(std::uint64_t position, Send send, base::Time now) {
  const auto [added, is_new] = all_.emplace(position, std::move(send));
  if (!is_new) return false;
  const protocol::MessageHeader& header = *added->second.header;
  by_request_[header.request_id].insert(position);
  without_credit_.insert(position);
  if (header.layout.end() <= channel::kMaxEmbeddedBytes) return true;
  if (without_room_.empty()) lacks_room_since_ = now;
  needing_slot_.insert(position);
  without_room_.insert(position);
  return true;
}

void HeldSends::OnRoom(std::uint64_t position, base::Time now) {
  const auto found = without_room_.find(position);
  if (found == without_room_.end()) return;
  if (found == without_room_.begin()) lacks_room_since_ = now;
  without_room_.erase(found);
}

void HeldSends::Remove(std::uint64_t position, base::Time now) {
  const auto removed = all_.extract(position);
  needing_slot_.erase(position);
  OnCredit(position);
  OnRoom(position, now);
  const auto request = by_request_.find(removed.mapped().header->request_id);
  request->second.erase(position);
  if (request->second.empty()) by_request_.erase(request);
}

void HeldSends::AddTo(Ahead& ahead, std::uint64_t position, const std::string& request_id) const {
  const auto has_earlier = [&](const std::set<std::uint64_t>& positions) {
    return !positions.empty() && *positions.begin() < position;
  };
  const auto request = by_request_.find(request_id);
  ahead.any = ahead.any || all_.begin()->first < position;
  ahead.of_request =
      ahead.of_request || (request != by_request_.end() && has_earlier(request->second));
  ahead.lacks_credit = ahead.lacks_credit || has_earlier(without_credit_);
  ahead.needs_slot = ahead.needs_slot || has_earlier(needing_slot_);
  if (has_earlier(without_room_))
    ahead.lacks_room_since = std::min(ahead.lacks_room_since, lacks_room_since_);
}

}  // namespace tensorferry::internal
