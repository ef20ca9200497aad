#pragma once

#include <cstdint>
#include <list>
#include <memory_resource>
#include <optional>
#include <set>
#include <unordered_map>

namespace tensorferry::memory {

// Tracks which bytes of an arena are in use, and never touches its memory. Best fit with
// coalescing, in O(log n). Among equal fits it takes the one freed last, and it allocates from the
// front of a block, so steady traffic reuses bytes that are still cached. Not thread-safe.
class Allocator {
  struct Block {
    std::uint64_t segment = 0;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
    std::uint64_t freed = 0;  // Rises with each block that becomes free. 0: in use.
  };
  // Grouped by segment, and in address order within each.
  using Blocks = std::pmr::list<Block>;

 public:
  class Allocation {
   public:
    Allocation() = default;
    std::uint64_t segment() const { return block_->segment; }
    std::uint64_t offset() const { return block_->offset; }

   private:
    friend class Allocator;
    explicit Allocation(Blocks::iterator block) : block_(block) {}
    Blocks::iterator block_;
  };

  void AddSegment(std::uint64_t id, std::uint64_t size);
  void RemoveSegment(std::uint64_t id);  // It must be empty.
  bool IsEmpty(std::uint64_t id) const;

  // Offsets are aligned to whatever all sizes are multiples of.
  std::optional<Allocation> Allocate(std::uint64_t size);

  // Returns whether that left the segment empty.
  bool Free(Allocation allocation);

  std::uint64_t segments() const { return segments_.size(); }
  std::uint64_t total_bytes() const { return total_bytes_; }
  std::uint64_t used_bytes() const { return used_bytes_; }
  std::uint64_t free_bytes() const { return total_bytes_ - used_bytes_; }
  std::uint64_t empty_segment_bytes() const { return empty_segment_bytes_; }
  std::uint64_t largest_free_block() const;

  // 1 - largest free block / min(free bytes, largest segment), and 0 when nothing is free.
  double fragmentation() const;

 private:
  struct BestFirst {
    using is_transparent = void;
    bool operator()(Blocks::iterator a, Blocks::iterator b) const {
      return a->size != b->size ? a->size < b->size : a->freed > b->freed;
    }
    bool operator()(Blocks::iterator block, std::uint64_t size) const { return block->size < size; }
  };

  bool StartsSegment(Blocks::const_iterator block) const;
  bool SpansSegment(Blocks::const_iterator block) const;
  void MarkFree(Blocks::iterator block);

  std::pmr::unsynchronized_pool_resource nodes_;
  Blocks blocks_{&nodes_};
  std::pmr::set<Blocks::iterator, BestFirst> free_{&nodes_};
  // A segment's first block keeps its node through every split and merge.
  std::unordered_map<std::uint64_t, Blocks::iterator> segments_;
  std::multiset<std::uint64_t> segment_sizes_;
  std::uint64_t frees_ = 0;
  std::uint64_t total_bytes_ = 0;
  std::uint64_t used_bytes_ = 0;
  std::uint64_t empty_segment_bytes_ = 0;
};

}  // namespace tensorferry::memory
