#include "channel/room_queue.h"

namespace tensorferry::channel {

void RoomQueue::Add(const OfferId& id, const std::string& request_id, std::uint64_t size,
                    base::Time now) {
  if (waiting_.empty()) pass_at_ = now + protocol::kWaitBeforePassing;
  const auto request = by_request_.try_emplace(request_id).first;
  const std::size_t range = protocol::SizeRangeOf(size);
  waiting_[id] = {request, range};
  request->second.insert(id);
  if (request->second.size() == 1) ranges_.at(range).firsts.insert(id);
}

void RoomQueue::Remove(const OfferId& id, base::Time now) {
  const auto found = waiting_.find(id);
  if (found == waiting_.end()) return;
  if (found == waiting_.begin()) pass_at_ = now + protocol::kWaitBeforePassing;
  const auto [request, index] = found->second;
  waiting_.erase(found);
  Range& range = ranges_.at(index);
  range.firsts.erase(id);
  if (range.has_turn == id) range.has_turn.reset();
  request->second.erase(id);
  if (request->second.empty()) return static_cast<void>(by_request_.erase(request));
  const OfferId& next = *request->second.begin();
  ranges_.at(waiting_.at(next).range).firsts.insert(next);
}

void RoomQueue::Retry(const OfferId& id, base::Time now) {
  ranges_.at(waiting_.at(id).range).has_turn.reset();
  pass_at_ = now + protocol::kWaitBeforePassing;
}

std::optional<RoomQueue::Turn> RoomQueue::Next(base::Time now) {
  for (Range& range : ranges_) {
    if (range.has_turn || range.firsts.empty()) continue;
    const OfferId& id = *range.firsts.begin();
    const bool passes = in_order_ && id != waiting_.begin()->first;
    if (passes && now < pass_at_) continue;
    range.has_turn = id;
    return Turn{id, passes};
  }
  return std::nullopt;
}

}  // namespace tensorferry::channel
