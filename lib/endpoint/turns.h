#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "endpoint/destination.h"

namespace tensorferry::internal {

// Keeps a send behind the non-blocking sends to the same receivers that were made before it.
class Turns {
 public:
  // A turn after all so far. Later ones wait for it only where it is held.
  std::uint64_t Next() { return ++last_; }

  void Hold(std::uint64_t turn, const Destination& to);
  void Release(std::uint64_t turn, const Destination& to);

  // One peer can be named in several ways, and which are the same shows only as they connect. So
  // this asks afresh each time.
  bool HasCome(Engine& engine, std::uint64_t turn, const Destination& to) const;

  std::size_t held() const { return held_; }

 private:
  struct Queue {
    Destination to;
    std::set<std::uint64_t> turns;
  };

  std::uint64_t last_ = 0;
  std::size_t held_ = 0;
  std::map<std::string, Queue> queues_;  // By Destination::Key.
};

}  // namespace tensorferry::internal
