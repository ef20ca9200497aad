#include "simulation/model/memory.h"

#include <algorithm>
#include <cstring>

namespace tensorferry::simulation {
namespace {

constexpr std::uint64_t kWord = sizeof(std::uint64_t);
constexpr std::uint64_t kPoison = 0xdeadbeef;

template <typename Visit>
void ForEachWord(std::uint64_t size, const Visit& visit) {
  for (std::uint64_t chunk = 0; chunk < size; chunk += protocol::kChunkBytes) {
    const std::uint64_t length = std::min(protocol::kChunkBytes, size - chunk);
    for (std::uint64_t at = 0; at < length; at = 8 * at + kWord) visit(chunk + at);
  }
}

std::uint64_t WordAt(std::uint64_t tag, std::uint64_t offset) { return tag << 32U | offset; }

}  // namespace

void Paint(const Region& payload, std::uint64_t tag) {
  ForEachWord(payload.size, [&](std::uint64_t at) {
    const std::uint64_t word = WordAt(tag, at);
    std::memcpy(payload.data + at, &word, kWord);
  });
}

bool Shows(const Region& payload, std::uint64_t tag) {
  bool same = true;
  ForEachWord(payload.size, [&](std::uint64_t at) {
    const std::uint64_t word = WordAt(tag, at);
    same = same && std::memcmp(payload.data + at, &word, kWord) == 0;
  });
  return same;
}

bool IsPoisoned(const Region& chunk, std::uint64_t offset) {
  const std::uint64_t word = WordAt(kPoison, offset);
  return std::memcmp(chunk.data, &word, kWord) == 0;
}

void CopyChunk(const Region& from, const Region& to) {
  ForEachWord(to.size, [&](std::uint64_t at) { std::memcpy(to.data + at, from.data + at, kWord); });
}

std::byte* BlockPool::Get(std::size_t index) {
  while (blocks_.size() <= index) blocks_.push_back(Region::OnHeap(kLargestPayload));
  return blocks_[index].data;
}

Region Arena::Reserve(std::uint64_t size) {
  if (free_.empty()) {
    segments_.push_back({.id = segments_.size(), .data = take_block_()});
    free_.push_back(&segments_.back());
  }
  Segment* reserved = free_.back();
  free_.pop_back();
  // A block still shows what an earlier run left in it.
  Paint({.data = reserved->data, .size = size}, kPoison);
  const auto release = [this, size](Segment* segment) {
    if (frozen_) return;
    world_.Require(segment->readers == 0, "promise 1: {} freed a slot that a peer is reading",
                   owner_);
    Paint({.data = segment->data, .size = size}, kPoison);
    free_.push_back(segment);
  };
  return {std::shared_ptr<Segment>(reserved, release), reserved->data, size,
          protocol::MemoryKind::kArena, protocol::Origin::kSlot};
}

const Arena::Segment& Arena::SegmentOf(const Region& slot) const {
  return *std::ranges::find(segments_, slot.data, &Segment::data);
}

}  // namespace tensorferry::simulation
