// What happens when the arena is full.
#include <atomic>
#include <deque>
#include <future>
#include <limits>
#include <stdexcept>
#include <thread>

#include "memory/starvation_guard.h"
#include "unit/memory/fixture.h"

namespace tensorferry::memory {
namespace {

using namespace std::chrono_literals;
using testing::UsedBytes;

class TiersTest : public SmallNode {
 protected:
  void SetUp() override {
    SmallNode::SetUp();
    config.arena_max = 8 * kMiB;
    config.pin_max = 0;
  }

  // Starts a Reserve on another thread, and returns once that is waiting.
  static std::future<std::shared_ptr<Slot>> Waiting(Stager& stager, std::uint64_t bytes) {
    auto waits = std::make_shared<std::atomic<bool>>(false);
    auto result = std::async(std::launch::async, [&stager, bytes, waits] {
      return stager->Reserve({.bytes = bytes,
                              .deadline = base::Clock::now() + 60s,
                              .on_wait = [waits] { *waits = true; }});
    });
    EXPECT_TRUE(Eventually([&] { return waits->load(); }));
    return result;
  }

  Warnings warnings;
};

TEST_F(TiersTest, UsesEveryTierAndThenFailsWithTheFigures) {
  config.spill_max = 4 * kMiB;
  config.heap_max = 5 * kMiB;
  Stager stager(config);
  const Slots held = stager.PutMany(4, 4 * kMiB);
  EXPECT_EQ(held[1]->tier, Tier::kArena);
  EXPECT_EQ(held[2]->tier, Tier::kSpill);
  EXPECT_EQ(held[3]->tier, Tier::kHeap);
  EXPECT_EQ(held[3]->segment, nullptr);
  EXPECT_TRUE(Mentions(Thrown<Exhausted>([&] { stager.Within(60ms, 4 * kMiB); }),
                       {"'test'", "arena.max (8 MiB)", "spill.max (4 MiB)", "heap.max (5 MiB)"}));

  const Stats stats = stager->stats();
  const std::map<std::string, std::uint64_t> reasons = {
      {"cap", 2}, {"cgroup", 0}, {"fragmented", 0}, {"shm_full", 0}};
  EXPECT_EQ(stats.spills_by_reason, reasons);
  EXPECT_EQ(stats.spilled_bytes_total, 8 * kMiB);
  EXPECT_EQ(stats.spill_bytes, 4 * kMiB);
  EXPECT_EQ(stats.heap_bytes, 4 * kMiB);
  EXPECT_GT(stats.waited, 0s);
  EXPECT_EQ(warnings.Count(), 1);
}

TEST_F(TiersTest, WhatCanNeverFitFailsWithoutADeadline) {
  Stager stager(config);
  for (const std::uint64_t bytes : {kGiB, std::numeric_limits<std::uint64_t>::max()}) {
    EXPECT_TRUE(Mentions(Thrown<Exhausted>([&] { stager->Reserve({.bytes = bytes}); }),
                         {"never", "arena.max", "spill_dir", "heap.max"}));
  }
  EXPECT_THROW(stager->Reserve({.bytes = 1, .tiers = {false, false, false}}), Exhausted);
}

TEST_F(TiersTest, FragmentationSpillsAndWarnsOnce) {
  config.arena_max = 64 * kMiB;
  Stager stager(config);
  Slots held = stager.PutMany(64, kMiB);
  for (std::size_t i = 0; i < held.size(); i += 2) held[i].reset();
  for (int i = 0; i < 3; ++i) EXPECT_EQ(stager.Put(8 * kMiB)->tier, Tier::kSpill);
  EXPECT_EQ(stager.Spills("fragmented"), 3U);
  EXPECT_GT(stager->stats().arena_fragmentation_ratio, 0.9);
  EXPECT_EQ(warnings.Count(), 1);
  EXPECT_EQ(warnings.Count({"8 MiB", "fragmented: 32 MiB of 64 MiB", "block is 1 MiB"}), 1);
  held.clear();
  EXPECT_EQ(stager->stats().arena_fragmentation_ratio, 0);
}

TEST_F(TiersTest, RecoversWhenAnotherProgramFreesTheDirectories) {
  config.heap_max = 8 * kMiB;
  Stager stager(config);
  std::optional<Hog> shm_hog(shm.path());
  const auto spilled = stager.Put(6 * kMiB);
  EXPECT_EQ(spilled->tier, Tier::kSpill);
  std::optional<Hog> spill_hog(spill.path());
  const auto on_heap = stager.Put(6 * kMiB);
  EXPECT_EQ(on_heap->tier, Tier::kHeap);
  EXPECT_EQ(stager.Spills("shm_full"), 2U);
  EXPECT_TRUE(Mentions(Thrown<Exhausted>([&] { stager.Within(100ms, 6 * kMiB); }),
                       {"free space of shm_dir", "free space of spill_dir"}));

  auto waiter = Waiting(stager, 6 * kMiB);
  spill_hog.reset();
  EXPECT_EQ(waiter.get()->tier, Tier::kSpill);
  shm_hog.reset();
  EXPECT_TRUE(Eventually([&] { return stager.Put(6 * kMiB)->tier == Tier::kArena; }));
  EXPECT_TRUE(Intact(*spilled) && Intact(*on_heap));
}

TEST_F(TiersTest, SpillTakesLittleMoreThanItNeedsAndGivesItBack) {
  Stager stager(config);
  auto slot = stager.Put(20 * kMiB);
  EXPECT_EQ(stager.Spills("cap"), 1U);
  EXPECT_EQ(UsedBytes(spill.path()), 20 * kMiB);
  slot.reset();
  EXPECT_TRUE(Eventually([&] { return UsedBytes(spill.path()) == 0; }, config.arena_idle / 2));
}

TEST_F(TiersTest, LeavingOutTheArenaIsNoSpill) {
  config.on_full = OnFull::kWait;
  Stager stager(config);
  EXPECT_EQ(stager.Put(kMiB, {.arena = false})->tier, Tier::kSpill);
  EXPECT_EQ(stager.Put(kMiB, {.arena = false, .spill = false})->tier, Tier::kHeap);
  EXPECT_EQ(stager->stats().spilled_bytes_total, 0U);
  EXPECT_EQ(stager->stats().arena_segments, 0U);
}

TEST_F(TiersTest, StrictWaitNeverSpills) {
  config.on_full = OnFull::kWait;
  Stager stager(config);
  auto held = stager.Put(8 * kMiB);
  EXPECT_TRUE(Mentions(Thrown<Exhausted>([&] { stager.Within(20ms, 1); }), {"on_full is wait"}));
  EXPECT_THROW(stager->Reserve({.bytes = 9 * kMiB}), Exhausted);
  auto waiter = Waiting(stager, kMiB);
  held.reset();
  EXPECT_EQ(waiter.get()->tier, Tier::kArena);
  EXPECT_EQ(UsedBytes(spill.path()), 0U);
}

TEST_F(TiersTest, SpillAfterWaitsForAReleaseFirst) {
  config.spill_after = 1h;
  Stager stager(config);
  auto held = stager.Put(8 * kMiB);
  EXPECT_EQ(stager.Put(9 * kMiB)->tier, Tier::kSpill) << "no release could make room for it";
  auto waiter = Waiting(stager, kMiB);
  held.reset();
  EXPECT_EQ(waiter.get()->tier, Tier::kArena);
}

TEST_F(TiersTest, SpillAfterThenSpills) {
  config.spill_after = 30ms;
  Stager stager(config);
  const auto held = stager.Put(8 * kMiB);
  EXPECT_EQ(stager.Put(kMiB)->tier, Tier::kSpill);
}

TEST_F(TiersTest, WithoutTimeToWaitItStartsGrowthForTheRetry) {
  Stager stager(config);
  EXPECT_THROW(stager.Within(0s, 8 * kMiB), Timeout);
  const auto held = stager.Poll(8 * kMiB);
  EXPECT_EQ(held->tier, Tier::kArena);
  // The heap, unless the spill arena's first segment is ready before the heap has been sized up.
  EXPECT_NE(stager.Within(0s, kMiB)->tier, Tier::kArena);
  EXPECT_TRUE(Eventually([&] { return stager.Within(0s, kMiB)->tier == Tier::kSpill; }));
}

TEST_F(TiersTest, WithoutTimeToWaitItLearnsThatShmIsFull) {
  Stager stager(config);
  const Hog hog(shm.path());
  EXPECT_NE(stager.Poll(kMiB)->tier, Tier::kArena);
  EXPECT_EQ(stager.Spills("shm_full"), 1U);
}

TEST_F(TiersTest, OnWaitAndCloseEachEndAWait) {
  config.on_full = OnFull::kWait;
  Stager stager(config);
  const auto held = stager.Put(8 * kMiB);
  const auto interrupt = [&] {
    EXPECT_EQ(stager->stats().live_slots, 1U);  // This would hang under the lock.
    throw std::range_error("interrupted");
  };
  EXPECT_THROW(stager->Reserve({.bytes = 1, .on_wait = interrupt}), std::range_error);
  auto waiter = Waiting(stager, 1);
  stager->Close();
  EXPECT_THROW(waiter.get(), Closed);
}

TEST_F(TiersTest, SmallRequestsDoNotStarveALargeOne) {
  config.on_full = OnFull::kWait;
  Stager stager(config);
  std::deque<std::shared_ptr<Slot>> span = {stager.Put(kMiB), stager.Put(kMiB)};
  auto large = Waiting(stager, 8 * kMiB);
  // Each small slot is replaced before it is released, so the arena never empties by itself.
  while (large.wait_for(1ms) != std::future_status::ready) {
    Thrown<Error>([&] { span.push_back(stager.Within(0s, kMiB)); });
    if (!span.empty()) span.pop_front();
  }
  EXPECT_EQ(large.get()->tier, Tier::kArena);
}

TEST(StarvationGuard, PriorityEndsWhenTheOvertakersAreGoneAndDoublesWhenTheyStay) {
  StarvationGuard guard;
  const base::Time start = base::Clock::now();
  const auto at = [&](int periods) { return start + periods * StarvationGuard::kStarvedAfter; };
  StarvationGuard::Waiter large{.tiers = 0b001, .since = start};
  const StarvationGuard::Waiter small{.tiers = 0b111, .since = start};

  guard.Refused(large, at(-1), at(1));
  EXPECT_FALSE(guard.Blocks(small, Tier::kArena, at(1))) << "only older slots are in the way";
  guard.Refused(large, at(1), at(2));
  EXPECT_TRUE(guard.Blocks(small, Tier::kArena, at(2)));
  EXPECT_FALSE(guard.Blocks(small, Tier::kHeap, at(2)));
  EXPECT_FALSE(guard.Blocks(large, Tier::kArena, at(2)));
  EXPECT_TRUE(guard.Refused(large, at(-1), at(2)));
  EXPECT_FALSE(guard.Blocks(small, Tier::kArena, at(2)));

  guard.Refused(large, at(3), at(3));
  EXPECT_TRUE(guard.Refused(large, at(3), at(4)));
  guard.Refused(large, at(5), at(5));
  EXPECT_TRUE(guard.Blocks(small, Tier::kArena, at(6)));
  EXPECT_FALSE(guard.Blocks(small, Tier::kArena, at(7)));
  EXPECT_TRUE(guard.Leave(large));
}

}  // namespace
}  // namespace tensorferry::memory
