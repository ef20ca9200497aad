// Full means slower, not broken.

#include "faults/fixture.h"
#include "support/sanitizers.h"
#include "support/scarcity.h"

namespace tensorferry::testing {
namespace {

using Room = Faults;

TEST_F(Room, MessagesHeldPastTheSizeOfShmDirSpillAndStayExact) {
  REQUIRE_PRIVILEGE(CanMount(), "mount a tmpfs");
  node.shm.MountTmpfs(64 * kMiB);
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);

  const Batch batch{.size = 16 * kMiB, .count = 20};
  sender.Deliver("receiver", batch);
  EXPECT_EQ(receiver.Hold(batch), Path::kFile);
  const double in_shm = receiver.Stat("received_bytes_total", "shm") / (16 * kMiB);
  EXPECT_GT(in_shm, 0);
  EXPECT_EQ(sender.Stat("spills_total"), 20 - in_shm);
  EXPECT_EQ(sender.Stat("spilled_bytes_total"), receiver.Stat("received_bytes_total", "file"));

  receiver.Release();
  EXPECT_TRUE(Drains(sender));
  EXPECT_EQ(sender.Stat("spill_bytes"), 0);
}

TEST_F(Room, ASenderStepsDownAsAnotherProgramFillsEachDirectoryAndThenRecovers) {
  REQUIRE_PRIVILEGE(CanMount(), "mount a tmpfs");
  Shrink(64 * kMiB);
  sending.heap_max = 8 * kMiB;
  receiving.spill_dir = other_node.spill.path();
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  std::uint64_t seed = 0;
  const auto hold = [&] {
    const Batch batch{.size = 6 * kMiB, .first = seed++};
    sender.Deliver("receiver", batch);
    return receiver.Hold(batch);
  };
  {
    const Hog shm(node.shm.path());
    EXPECT_EQ(hold(), Path::kFile);
    EXPECT_EQ(sender.Stat("spills_total", "shm_full"), 1);

    const Hog spill(node.spill.path());
    Path path = Path::kFile;
    while (path == Path::kFile) path = hold();  // Until the spill segments that it had are full.
    EXPECT_EQ(path, Path::kInline);

    receiver.Stop();  // So that the next message stays on the sender's heap.
    sender.Send("receiver", {.size = 6 * kMiB, .first = seed});
    EXPECT_TRUE(
        Raises<Exhausted>([&] { sender.Send("receiver", {.size = 6 * kMiB, .timeout = 300ms}); },
                          {node.shm.path(), node.spill.path(), "heap.max"}));
    receiver.Continue();
    EXPECT_EQ(receiver.Receive({.size = 6 * kMiB, .first = seed++}), Path::kInline);
  }
  EXPECT_TRUE(Eventually([&] {
    receiver.Release();
    return hold() == Path::kShm;
  }));
}

TEST_F(Room, AFragmentedArenaSpillsWarnsOnceAndHeals) {
  sending.arena_max = sending.arena_segment = 32 * kMiB;
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  sender.Deliver("receiver", {.count = 32});
  ASSERT_EQ(receiver.Hold({.count = 32}), Path::kShm);
  receiver.Run([](Self& self) {
    std::erase_if(self.held, [](const Message& one) { return std::stoi(one.key()) % 2 == 1; });
  });
  ASSERT_TRUE(sender.Reaches("arena_live_slots", 16));

  const Batch large{.size = 8 * kMiB, .count = 2};
  sender.Deliver("receiver", large);
  EXPECT_EQ(receiver.Receive(large), Path::kFile);
  EXPECT_EQ(sender.Stat("spills_total", "fragmented"), 2);
  EXPECT_GT(sender.Stat("arena_fragmentation_ratio"), 0.5);
  EXPECT_EQ(sender.Logged({"is fragmented", "16 MiB of 32 MiB is free"}), 1);

  receiver.Release();
  EXPECT_TRUE(Drains(sender));
  EXPECT_EQ(sender.Stat("arena_fragmentation_ratio"), 0);
  sender.Deliver("receiver", large);
  EXPECT_EQ(receiver.Receive(large), Path::kShm);
}

TEST_F(Room, AReceiverWithNoRoomRefusesAnInlineMessageInItsPlace) {
  Use(Path::kInline);
  receiving.arena_max = 8 * kMiB;
  receiving.on_full = OnFull::kWait;
  receiving.send_timeout = 1s;
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  sender.Deliver(receiver.address(), {.size = 6 * kMiB});
  receiver.Hold({.size = 6 * kMiB});

  // One could never fit, and one does not fit beside what is held.
  for (const std::uint64_t size : {9 * kMiB, 6 * kMiB}) {
    sender.Send(receiver.address(), {.size = size, .request = "large"});
    sender.Send(receiver.address(), {.size = 100, .first = 1, .request = "large"});
    EXPECT_TRUE(Raises<Exhausted>([&] { sender.Flush(); }, {"'receiver'", "'large'", "arena.max"}));
    EXPECT_TRUE(Raises<Exhausted>([&] { receiver.Receive(); }, {"'sender'", "'large'"}));
    receiver.Receive({.size = 100, .first = 1});
  }
  EXPECT_TRUE(Drains(sender));
  receiver.Release();
  ExpectToWork(sender, receiver);
}

// A sanitizer's shadow of the bytes written is several times the limit.
#ifndef UNDER_SANITIZER
using Cgroup = OnEveryPath;
ON_EVERY_PATH(Cgroup);

TEST_P(Cgroup, AGibibyteInFlightUnderALimitOfAQuarterKillsNobody) {
  const MemoryCgroup cgroup(256 * kMiB);
  REQUIRE_PRIVILEGE(cgroup.made(), "make a memory cgroup");
  const Worker::Place limited{.prepare = [&] { cgroup.Join(); }};
  SetPeerTimeout(kLongPeerTimeout);
  Worker sender("sender", sending, limited);
  Worker receiver("receiver", receiving, limited);

  const Batch batch{.size = 8 * kMiB, .count = 128};
  sender.Deliver(receiver.address(), batch);
  EXPECT_EQ(receiver.Stat("inbox_bytes"), kGiB);
  receiver.Receive(batch);
  if (path() == Path::kFile) return;  // Its page cache is the kernel's to reclaim.
  Worker& holder = path() == Path::kShm ? sender : receiver;
  EXPECT_GT(holder.Stat("spills_total", "cgroup"), 0);
  EXPECT_GT(holder.Logged({"256 MiB memory limit of cgroup"}), 0);
}
#endif

}  // namespace
}  // namespace tensorferry::testing
