#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "channel/channel.h"
#include "protocol/limits.h"

namespace tensorferry::channel {

// The channels by which one peer can get our payloads.
struct Route {
  struct Choice {
    Channel* channel = nullptr;
    Path path{};
  };

  // The best channel for such a payload, among those whose path both sides allow.
  std::optional<Choice> Choose(const PayloadType& type) const;
  // The same among those that rank below `after`.
  std::optional<Choice> Choose(const PayloadType& type, const Channel* after) const;
  // The same for one that is staged wherever suits best.
  std::optional<Choice> Best(std::uint64_t size = protocol::kChunkBytes) const;
  // Whether a payload for this peer may be staged on memory of that kind.
  bool MayStage(MemoryKind kind, std::uint64_t size) const;
  // Whether it needs no slot, because a channel takes it from a small block of its own.
  bool TakesScratch(std::uint64_t size, std::uint64_t backlog = 0) const {
    return Choose({.size = size, .origin = Origin::kScratch, .backlog = backlog}).has_value();
  }

  std::vector<Channel*> channels;  // Best first.
  protocol::PathSet paths;
  bool checksum = false;
  bool same_node = false;
  std::string detail;  // Why a better channel is not used, if there is one.
  std::string reason;  // The same, as a label of path_fallbacks_total.
  bool is_fault = false;
};

}  // namespace tensorferry::channel
