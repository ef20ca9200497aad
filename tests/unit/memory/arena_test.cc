// How an arena grows and shrinks.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>

#include "unit/memory/fixture.h"

namespace tensorferry::memory {
namespace {

using namespace std::chrono_literals;
using testing::UsedBytes;
using ArenaTest = SmallNode;

TEST_F(ArenaTest, HoldsNothingUntilWarmedAndThenLittle) {
  Stager stager(config);
  EXPECT_EQ(UsedBytes(shm.path()), 0U);
  stager->Warm();
  ASSERT_TRUE(Eventually([&] { return stager->stats().arena_segments == 1; }));
  EXPECT_EQ(UsedBytes(shm.path()), 4 * kMiB);
  EXPECT_EQ(stager.Within(0s, 100)->tier, Tier::kArena);
}

TEST_F(ArenaTest, SlotsAreAlignedAndCounted) {
  Stager stager(config);
  Slots slots = {stager.Put(1), stager.Put(257), stager.Put(3, {.arena = false, .spill = false})};
  for (const auto& slot : slots) {
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(slot->data) % kSlotAlignment, 0U);
  }
  EXPECT_EQ(slots[1]->size, 257U);
  EXPECT_EQ(slots[1]->data, slots[1]->segment->data() + slots[1]->offset);
  EXPECT_EQ(stager->stats().arena_used_bytes, 3 * kSlotAlignment);
  EXPECT_EQ(stager->stats().live_slots, 3U);
  EXPECT_GT(stager->stats().oldest_slot_age, 0s);
  slots.clear();
  EXPECT_EQ(stager->stats().live_slots, 0U);
  EXPECT_EQ(stager->stats().oldest_slot_age, 0s);
}

TEST_F(ArenaTest, SteadyTrafficReusesTheSameBytes) {
  Stager stager(config);
  const std::byte* first = stager.Put(kMiB)->data;
  for (int i = 0; i < 100; ++i) ASSERT_EQ(stager.Put(kMiB)->data, first);
  EXPECT_EQ(stager->stats().arena_segments, 1U);
}

TEST_F(ArenaTest, GrowsAheadOfNeed) {
  Stager stager(config);
  const Slots held = stager.PutMany(4, kMiB);
  EXPECT_TRUE(Eventually([&] { return stager->stats().arena_largest_free_block_bytes >= kMiB; }));
}

TEST_F(ArenaTest, MessagesOfOneSizeFillTheCap) {
  for (const int count : {1, 4, 5, 64}) {
    config.arena_max = 64 * kMiB;
    Stager stager(config);
    stager->Warm();
    for (const auto& slot : stager.PutMany(count, 64 / count * kMiB)) {
      EXPECT_EQ(slot->tier, Tier::kArena) << count;
      EXPECT_TRUE(Intact(*slot));
    }
  }
}

TEST_F(ArenaTest, ALargeMessageGetsASegmentThatIsReused) {
  config.arena_max = 64 * kMiB;
  config.arena_segment = 4 * kMiB;
  Stager stager(config);
  const std::uint64_t id = stager.Put(10 * kMiB + 1)->segment->id();
  EXPECT_EQ(stager.Put(10 * kMiB + 100 * kKiB)->segment->id(), id);
  EXPECT_EQ(stager->stats().arena_segments, 1U);
}

TEST_F(ArenaTest, EmptySegmentsMakeWayForALargeMessage) {
  // The first is stopped by its cap, the second by its share of shm_dir.
  for (const auto cap : {std::optional(32 * kMiB), std::optional<std::uint64_t>()}) {
    config.arena_max = cap;
    config.arena_segment = 4 * kMiB;
    Stager stager(config);
    stager.PutMany(32, kMiB);
    EXPECT_EQ(stager.Put(30 * kMiB)->tier, Tier::kArena);
    EXPECT_EQ(stager.retired().size(), 8U);
    EXPECT_LE(UsedBytes(shm.path()), 32 * kMiB);
  }
}

TEST_F(ArenaTest, AnIdleSegmentIsFreedEvenIfAPeerStillMapsIt) {
  config.arena_idle = 0s;
  Stager stager(config);
  auto slot = stager.Put(kMiB);
  const auto peers = AsPeer(*slot);
  EXPECT_EQ(std::memcmp(peers->data() + slot->offset, slot->data, kMiB), 0);
  slot.reset();
  EXPECT_TRUE(Eventually([&] { return UsedBytes(shm.path()) == 0; }));
  EXPECT_EQ(stager.retired(), std::vector{peers->id()});
  EXPECT_NE(stager.Put(kMiB)->segment->id(), peers->id());
}

TEST_F(ArenaTest, CloseLeavesTheContentsToReadersAndFreesTheRest) {
  std::shared_ptr<Slot> slot;
  {
    Stager stager(config);
    slot = stager.Put(kMiB);
    stager.Put(16 * kMiB);
    stager->Close();
    // The rest of the slot's own segment is freed in the background.
    EXPECT_LE(UsedBytes(shm.path()), slot->segment->size());
    EXPECT_THROW(stager.Put(1), Closed);
  }
  EXPECT_TRUE(Intact(*slot));
  auto peers = AsPeer(*slot);
  const std::byte written = slot->data[0];
  slot.reset();
  Segment::AwaitDropped();
  EXPECT_EQ(peers->data()[0], written);
  peers.reset();
  EXPECT_TRUE(Eventually([&] { return UsedBytes(shm.path()) == 0; }));
}

TEST_F(ArenaTest, AdoptTakesOnlyRegularFilesWithContents) {
  const auto adopt = [](const std::string& path, int flags) {
    Segment::Adopt(io::Fd::Open([&] { return ::open(path.c_str(), flags, 0600); }), 1,
                   Tier::kArena);
  };
  EXPECT_THROW(adopt("/dev/zero", O_RDWR), Corrupt);
  EXPECT_THROW(adopt(shm.path(), O_RDONLY), Corrupt);
  EXPECT_THROW(adopt(shm.path() + "/file", O_RDWR | O_CREAT), Corrupt);
  ASSERT_EQ(::truncate((shm.path() + "/file").c_str(), 1), 0);
  EXPECT_THROW(adopt(shm.path() + "/file", O_RDONLY), Exhausted);
}

TEST_F(ArenaTest, AForkedChildFaultsAndUndoesNothing) {
  auto stager = std::make_unique<Stager>(config);
  auto slot = stager->Put(kMiB);
  InChild([&] {
    // A write from memory that faults is EFAULT.
    const io::Fd file =
        io::Fd::Open([&] { return ::open(shm.path().c_str(), O_TMPFILE | O_RDWR, 0600); });
    EXPECT_EQ(::write(file.get(), slot->data, 1), -1);
    EXPECT_EQ(errno, EFAULT);
    EXPECT_THROW(stager->Put(1), Closed);
    slot.reset();
    stager.reset();
  });
  EXPECT_TRUE(Intact(*slot));
  EXPECT_EQ((*stager)->stats().live_slots, 1U);
}

TEST_F(ArenaTest, HoldsAHundredThousandSlots) {
  Stager stager(config);
  Slots slots = stager.PutMany(100'000, 200);
  EXPECT_EQ(stager->stats().live_slots, 100'000U);
  EXPECT_EQ(stager->stats().spilled_bytes_total, 0U);
  std::shuffle(slots.begin(), slots.end(), std::mt19937(1));
  slots.clear();
  EXPECT_EQ(stager->stats().arena_used_bytes, 0U);
  EXPECT_EQ(stager->stats().arena_fragmentation_ratio, 0);
}

TEST_F(ArenaTest, ThreadsNeverShareBytesWhileSegmentsComeAndGo) {
  config.arena_max = 6 * kMiB;
  config.arena_segment = kMiB;
  config.arena_idle = 0s;
  config.spill_max = 6 * kMiB;
  Stager stager(config);
  std::vector<std::thread> threads(4);
  for (unsigned seed = 0; seed < threads.size(); ++seed) {
    threads[seed] = std::thread([&stager, seed] {
      std::mt19937 random(seed);
      Slots held(4);
      for (int i = 0; i < 400; ++i) {
        auto& slot = held[random() % held.size()];
        EXPECT_TRUE(!slot || Intact(*slot));
        slot.reset();
        slot = stager.Put(1 + random() % (4 * kMiB >> random() % 6));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(stager->stats().live_slots, 0U);
  EXPECT_TRUE(Eventually([&] { return UsedBytes(shm.path()) + UsedBytes(spill.path()) == 0; }));
}

TEST(LargeArena, StagesMoreThanFourGibibytes) {
  const testing::Sandbox sandbox;
  Stager stager(sandbox.config());
  // On disk, where reserving is quick and takes no memory.
  const auto slot = stager.Within(60s, 4 * kGiB + 1, {.arena = false, .heap = false});
  slot->data[4 * kGiB] = std::byte{7};
  EXPECT_EQ(AsPeer(*slot)->data()[4 * kGiB], std::byte{7});
  EXPECT_EQ(slot->data[0], std::byte{0});
}

}  // namespace
}  // namespace tensorferry::memory
