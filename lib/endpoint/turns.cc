#include "endpoint/turns.h"

#include <algorithm>

namespace tensorferry::internal {

void Turns::Hold(std::uint64_t turn, const Destination& to) {
  if (queues_.try_emplace(to.Key(), Queue{to}).first->second.turns.insert(turn).second) ++held_;
}

void Turns::Release(std::uint64_t turn, const Destination& to) {
  const auto queue = queues_.find(to.Key());
  if (queue == queues_.end()) return;
  held_ -= queue->second.turns.erase(turn);
  if (queue->second.turns.empty()) queues_.erase(queue);
}

bool Turns::HasCome(Engine& engine, std::uint64_t turn, const Destination& to) const {
  if (queues_.empty()) return true;
  const std::string key = to.Key();
  const protocol::PeerId peer = to.Known(engine);
  return std::none_of(queues_.begin(), queues_.end(), [&](const auto& entry) {
    const Queue& queue = entry.second;
    return *queue.turns.begin() < turn &&
           (entry.first == key || (peer != 0 && queue.to.Known(engine) == peer));
  });
}

}  // namespace tensorferry::internal
