#include "memory/arena/allocator.h"

#include <algorithm>
#include <iterator>

#include "base/check.h"

namespace tensorferry::memory {

void Allocator::AddSegment(std::uint64_t id, std::uint64_t size) {
  TF_CHECK(size > 0 && !segments_.contains(id));
  const auto block = blocks_.insert(blocks_.end(), Block{.segment = id, .size = size});
  MarkFree(block);
  segments_.emplace(id, block);
  segment_sizes_.insert(size);
  total_bytes_ += size;
  empty_segment_bytes_ += size;
}

void Allocator::RemoveSegment(std::uint64_t id) {
  TF_CHECK(IsEmpty(id));
  const auto block = segments_.extract(id).mapped();
  segment_sizes_.erase(segment_sizes_.find(block->size));
  total_bytes_ -= block->size;
  empty_segment_bytes_ -= block->size;
  free_.erase(block);
  blocks_.erase(block);
}

bool Allocator::IsEmpty(std::uint64_t id) const {
  const auto block = segments_.at(id);
  return block->freed != 0 && SpansSegment(block);
}

std::optional<Allocator::Allocation> Allocator::Allocate(std::uint64_t size) {
  TF_CHECK(size > 0);
  const auto best = free_.lower_bound(size);
  if (best == free_.end()) return std::nullopt;
  const auto block = *best;
  if (SpansSegment(block)) empty_segment_bytes_ -= block->size;
  auto entry = free_.extract(best);
  if (block->size > size) {
    entry.value() = blocks_.insert(std::next(block), Block{.segment = block->segment,
                                                           .offset = block->offset + size,
                                                           .size = block->size - size,
                                                           .freed = block->freed});
    free_.insert(std::move(entry));
  }
  block->size = size;
  block->freed = 0;
  used_bytes_ += size;
  return Allocation(block);
}

bool Allocator::Free(Allocation allocation) {
  auto block = allocation.block_;
  TF_CHECK(block->freed == 0);
  used_bytes_ -= block->size;
  if (const auto next = std::next(block); !StartsSegment(next) && next->freed != 0) {
    free_.erase(next);
    block->size += next->size;
    blocks_.erase(next);
  }
  if (!StartsSegment(block) && std::prev(block)->freed != 0) {
    const auto previous = std::prev(block);
    free_.erase(previous);
    previous->size += block->size;
    blocks_.erase(block);
    block = previous;
  }
  MarkFree(block);
  if (!SpansSegment(block)) return false;
  empty_segment_bytes_ += block->size;
  return true;
}

std::uint64_t Allocator::largest_free_block() const {
  return free_.empty() ? 0 : (*free_.rbegin())->size;
}

double Allocator::fragmentation() const {
  if (free_.empty()) return 0;
  const std::uint64_t possible = std::min(free_bytes(), *segment_sizes_.rbegin());
  return 1 - static_cast<double>(largest_free_block()) / static_cast<double>(possible);
}

bool Allocator::StartsSegment(Blocks::const_iterator block) const {
  return block == blocks_.end() || block->offset == 0;
}

bool Allocator::SpansSegment(Blocks::const_iterator block) const {
  return StartsSegment(block) && StartsSegment(std::next(block));
}

void Allocator::MarkFree(Blocks::iterator block) {
  block->freed = ++frees_;
  free_.insert(block);
}

}  // namespace tensorferry::memory
