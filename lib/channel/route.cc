#include "channel/route.h"

#include <algorithm>

namespace tensorferry::channel {
namespace {

// An empty payload takes no path at all, so `paths` cannot forbid it.
std::optional<Route::Choice> Try(const Route& route, Channel* channel, const PayloadType& type) {
  if (type.origin == Origin::kScratch && !channel->traits().takes_scratch) return std::nullopt;
  const std::optional<Path> path = channel->PathFor(type);
  if (!path || (type.size != 0 && !route.paths.Has(*path))) return std::nullopt;
  return Route::Choice{channel, *path};
}

}  // namespace

std::optional<Route::Choice> Route::Choose(const PayloadType& type) const {
  for (Channel* channel : channels) {
    if (const auto choice = Try(*this, channel, type)) return choice;
  }
  return std::nullopt;
}

std::optional<Route::Choice> Route::Choose(const PayloadType& type, const Channel* after) const {
  for (auto next = std::ranges::find(channels, after); next != channels.end(); ++next) {
    if (const auto choice = *next != after ? Try(*this, *next, type) : std::nullopt) return choice;
  }
  return std::nullopt;
}

std::optional<Route::Choice> Route::Best(std::uint64_t size) const {
  for (Channel* channel : channels) {
    for (const MemoryKind kind : {MemoryKind::kArena, MemoryKind::kSpill, MemoryKind::kHeap}) {
      if (const auto choice = Try(*this, channel, {size, kind})) return choice;
    }
  }
  return std::nullopt;
}

bool Route::MayStage(MemoryKind kind, std::uint64_t size) const {
  const std::optional<Choice> choice = Choose({size, kind});
  // Staging prefers the arena, so that is ruled out where another kind gets a better channel.
  return choice && (kind != MemoryKind::kArena || choice->channel == Best(size)->channel);
}

}  // namespace tensorferry::channel
