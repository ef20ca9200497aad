#include "protocol/session/arrival_queue.h"

#include "base/hot_path.h"

#include <utility>

namespace tensorferry::protocol {

TF_RARE_PATH InboundMessage& ArrivalQueue::Add(InboundMessage&& message) {
  const std::uint64_t seq = message.seq;
  Waiting& waiting = by_seq_.emplace_hint(by_seq_.end(), seq, Waiting{std::move(message)})->second;
  if (waiting.message.many) {
    barriers_.insert(seq);
  } else if (waiting.message.call == 0) {
    const auto request = by_request_.try_emplace(waiting.message.header->request_id).first;
    request->second.push_back(seq);
    waiting.request = request;
  }
  return waiting.message;
}

TF_RARE_PATH void ArrivalQueue::MarkComplete(std::uint64_t seq) {
  by_seq_.at(seq).is_complete = true;
  candidates_.insert(seq);
}

bool ArrivalQueue::MayLeave(const Waiting& waiting) const {
  const std::uint64_t seq = waiting.message.seq;
  if (!waiting.is_complete) return false;
  if (waiting.message.many) return by_seq_.begin()->first == seq;
  if (!waiting.request) return true;
  return (*waiting.request)->second.front() == seq &&
         (barriers_.empty() || seq < *barriers_.begin());
}

TF_RARE_PATH std::optional<InboundMessage> ArrivalQueue::Pop() {
  while (!candidates_.empty()) {
    const auto found = by_seq_.find(candidates_.extract(candidates_.begin()).value());
    if (!MayLeave(found->second)) continue;
    Waiting leaving = std::move(found->second);
    by_seq_.erase(found);
    if (leaving.request) {
      std::list<std::uint64_t>& rest = (*leaving.request)->second;
      rest.pop_front();
      if (rest.empty()) {
        by_request_.erase(*leaving.request);
      } else {
        candidates_.insert(rest.front());
      }
    } else if (barriers_.erase(leaving.message.seq) != 0) {
      const std::uint64_t end = barriers_.empty() ? UINT64_MAX : *barriers_.begin();
      for (const std::uint64_t seq : Between(0, end)) candidates_.insert(seq);
    }
    if (!barriers_.empty()) candidates_.insert(*barriers_.begin());
    return std::move(leaving.message);
  }
  return std::nullopt;
}

TF_RARE_PATH std::vector<std::uint64_t> ArrivalQueue::Between(std::uint64_t after,
                                                              std::uint64_t before) const {
  std::vector<std::uint64_t> seqs;
  for (auto next = by_seq_.upper_bound(after); next != by_seq_.end() && next->first < before;
       ++next)
    seqs.push_back(next->first);
  return seqs;
}

std::optional<std::uint64_t> ArrivalQueue::FirstAfter(std::uint64_t seq) const {
  const auto found = by_seq_.upper_bound(seq);
  return found != by_seq_.end() ? std::optional(found->first) : std::nullopt;
}

}  // namespace tensorferry::protocol
