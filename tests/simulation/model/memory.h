#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <utility>
#include <vector>

#include "protocol/limits.h"
#include "protocol/messages.h"
#include "simulation/model/world.h"

// Promise 1: right bytes, and no memory reused under a reader.
namespace tensorferry::simulation {

using protocol::PeerId;
using protocol::Region;

// More chunks than a receiver asks for at once.
inline constexpr std::uint64_t kLargestPayload = 10 * protocol::kChunkBytes;

// A payload's pattern is a few words of each chunk, which depend on a tag and on their place. That
// keeps a large one cheap. Sizes are multiples of a word.
void Paint(const Region& payload, std::uint64_t tag);
bool Shows(const Region& payload, std::uint64_t tag);
// Whether the chunk at `offset` of a slot shows that the slot is free, or not filled yet.
bool IsPoisoned(const Region& chunk, std::uint64_t offset);
void CopyChunk(const Region& from, const Region& to);

// Blocks that outlive a run, so that the next one need not fault them in.
class BlockPool {
 public:
  std::byte* Get(std::size_t index);

 private:
  std::vector<Region> blocks_;
};

// One process's staging. Each slot has a segment to itself, which is poisoned when the slot is
// freed and is then the first to be reused.
class Arena {
 public:
  struct Segment {
    std::uint64_t id = 0;
    std::byte* data = nullptr;
    int readers = 0;  // In other processes.
  };

  // `take_block` gives kLargestPayload bytes.
  Arena(World& world, PeerId owner, std::function<std::byte*()> take_block)
      : world_(world), owner_(owner), take_block_(std::move(take_block)) {}

  Region Reserve(std::uint64_t size);
  const Segment& SegmentOf(const Region& slot) const;
  Segment& segment(std::uint64_t id) { return segments_.at(id); }

  // The owner has closed or died, so whatever its peers have mapped stays as it is.
  void Freeze() { frozen_ = true; }
  std::size_t live_slots() const { return segments_.size() - free_.size(); }

 private:
  World& world_;
  const PeerId owner_;
  const std::function<std::byte*()> take_block_;
  std::deque<Segment> segments_;
  std::vector<Segment*> free_;
  bool frozen_ = false;
};

}  // namespace tensorferry::simulation
