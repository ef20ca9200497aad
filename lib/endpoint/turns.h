#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace tensorferry::internal {

// Keeps a send behind the non-blocking sends to the same receivers that were made before it.
class Turns {
 public:
  struct Turn {
    std::uint64_t number = 0;
    std::vector<std::string> keys;  // Of its receivers.
  };

  // A turn after all so far. Unless it is also Held, no later one waits for it.
  Turn Next(std::vector<std::string> keys) { return {++last_, std::move(keys)}; }

  void Hold(const Turn& turn) {
    ++held_;
    for (const std::string& key : turn.keys) queues_[key].insert(turn.number);
  }

  void Release(const Turn& turn) {
    --held_;
    for (const std::string& key : turn.keys) {
      const auto queue = queues_.find(key);
      if (queue != queues_.end() && queue->second.erase(turn.number) != 0 && queue->second.empty())
        queues_.erase(queue);
    }
  }

  bool HasCome(const Turn& turn) const {
    return std::all_of(turn.keys.begin(), turn.keys.end(), [&](const std::string& key) {
      const auto queue = queues_.find(key);
      return queue == queues_.end() || *queue->second.begin() >= turn.number;
    });
  }

  std::size_t held() const { return held_; }

 private:
  std::uint64_t last_ = 0;
  std::size_t held_ = 0;
  std::map<std::string, std::set<std::uint64_t>> queues_;
};

}  // namespace tensorferry::internal
