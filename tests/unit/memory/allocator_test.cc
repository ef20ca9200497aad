#include "memory/arena/allocator.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <vector>

#include "tensorferry/config.h"

namespace tensorferry::memory {
namespace {

// The allocator beside a model that has one flag for each unit of each segment.
class Twins {
 public:
  void Step(unsigned choice, unsigned amount) {
    if (choice % 16 == 0) {
      allocator_.AddSegment(++last_id_, amount % 64 + 1);
      used_[last_id_].resize(amount % 64 + 1);
    } else if (choice % 16 == 1) {
      RemoveIfEmpty(amount % (last_id_ + 1));
    } else if (choice % 16 < 10) {
      Allocate(amount % 12 + 1);
    } else if (!live_.empty()) {
      Free(amount % live_.size());
    }
    CheckFigures();
  }

  void Drain() {
    while (!live_.empty()) Free(0);
    RC_ASSERT(allocator_.empty_segment_bytes() == allocator_.total_bytes());
    RC_ASSERT(allocator_.fragmentation() == 0);
  }

 private:
  struct Hole {
    std::uint64_t segment, offset, size;
  };
  struct Live {
    Allocator::Allocation allocation;
    Hole place;
  };

  std::vector<Hole> Holes() const {
    std::vector<Hole> holes;
    for (const auto& [id, units] : used_) {
      for (std::uint64_t at = 0; at < units.size(); ++at) {
        if (units[at] != 0) continue;
        if (at == 0 || units[at - 1] != 0) holes.push_back({id, at, 0});
        ++holes.back().size;
      }
    }
    return holes;
  }

  bool IsEmpty(std::uint64_t id) const {
    return std::count(used_.at(id).begin(), used_.at(id).end(), 1) == 0;
  }

  void Mark(const Hole& place, char used) {
    std::fill_n(&used_[place.segment][place.offset], place.size, used);
  }

  void RemoveIfEmpty(std::uint64_t id) {
    if (!used_.contains(id)) return;
    RC_ASSERT(allocator_.IsEmpty(id) == IsEmpty(id));
    if (!IsEmpty(id)) return;
    allocator_.RemoveSegment(id);
    used_.erase(id);
  }

  void Allocate(std::uint64_t size) {
    const auto allocation = allocator_.Allocate(size);
    std::uint64_t best = 0;
    std::uint64_t chosen = 0;
    for (const Hole& hole : Holes()) {
      if (hole.size >= size && (best == 0 || hole.size < best)) best = hole.size;
      if (allocation && hole.segment == allocation->segment() &&
          hole.offset == allocation->offset()) {
        chosen = hole.size;
      }
    }
    RC_ASSERT(allocation.has_value() == (best != 0));
    RC_ASSERT(chosen == best);
    if (!allocation) return;
    live_.push_back({*allocation, {allocation->segment(), allocation->offset(), size}});
    Mark(live_.back().place, 1);
  }

  void Free(std::size_t index) {
    const Live live = live_[index];
    live_[index] = live_.back();
    live_.pop_back();
    Mark(live.place, 0);
    RC_ASSERT(live.allocation.offset() == live.place.offset);
    const bool emptied = allocator_.Free(live.allocation);
    RC_ASSERT(emptied == IsEmpty(live.place.segment));
  }

  void CheckFigures() const {
    std::uint64_t free = 0, largest_hole = 0, total = 0, largest_segment = 0, empty = 0;
    for (const Hole& hole : Holes()) {
      free += hole.size;
      largest_hole = std::max(largest_hole, hole.size);
    }
    for (const auto& [id, units] : used_) {
      total += units.size();
      largest_segment = std::max(largest_segment, units.size());
      if (IsEmpty(id)) empty += units.size();
    }
    const auto possible = static_cast<double>(std::min(free, largest_segment));
    const double fragmentation = free == 0 ? 0 : 1 - static_cast<double>(largest_hole) / possible;
    RC_ASSERT(allocator_.segments() == used_.size());
    RC_ASSERT(allocator_.total_bytes() == total);
    RC_ASSERT(allocator_.free_bytes() == free);
    RC_ASSERT(allocator_.largest_free_block() == largest_hole);
    RC_ASSERT(allocator_.empty_segment_bytes() == empty);
    RC_ASSERT(allocator_.fragmentation() == fragmentation);
  }

  Allocator allocator_;
  std::map<std::uint64_t, std::vector<char>> used_;
  std::vector<Live> live_;
  std::uint64_t last_id_ = 0;
};

TEST(Allocator, MatchesASimpleModel) {
  // RC_PARAMS in the environment chooses another seed.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): RapidCheck has no other way in.
  ::setenv("RC_PARAMS", "seed=1 max_success=300 max_size=400", 0);
  EXPECT_TRUE(rc::check([](const std::vector<unsigned>& steps) {
    Twins twins;
    for (const unsigned step : steps) twins.Step(step % 16, step / 16);
    twins.Drain();
  }));
}

TEST(Allocator, AmongEqualFitsTakesTheOneFreedLast) {
  Allocator allocator;
  allocator.AddSegment(1, 70);
  std::vector<Allocator::Allocation> all(7);
  for (auto& allocation : all) allocation = allocator.Allocate(10).value();
  for (const int index : {1, 5, 3}) allocator.Free(all[index]);
  for (const std::uint64_t offset : {30, 50, 10}) {
    EXPECT_EQ(allocator.Allocate(10).value().offset(), offset);
  }
}

TEST(Allocator, APipelineOfOneSizeStaysOnAFewBlocks) {
  Allocator allocator;
  allocator.AddSegment(1, 1000);
  allocator.AddSegment(2, 1000);
  auto older = allocator.Allocate(10).value();
  const std::uint64_t segment = older.segment();
  for (int i = 0; i < 500; ++i) {
    const auto newer = allocator.Allocate(10).value();
    ASSERT_EQ(newer.segment(), segment);
    ASSERT_LE(newer.offset(), 10U);
    allocator.Free(std::exchange(older, newer));
  }
}

TEST(Allocator, HasNoCliffAtFourGibibytes) {
  Allocator allocator;
  allocator.AddSegment(1, 64 * kGiB);
  const auto first = allocator.Allocate(4 * kGiB + 256).value();
  EXPECT_EQ(allocator.Allocate(5 * kGiB).value().offset(), 4 * kGiB + 256);
  allocator.Free(first);
  EXPECT_EQ(allocator.used_bytes(), 5 * kGiB);
  EXPECT_EQ(allocator.largest_free_block(), 55 * kGiB - 256);
}

}  // namespace
}  // namespace tensorferry::memory
