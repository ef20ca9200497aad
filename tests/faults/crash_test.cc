// Peers that die by SIGKILL.

#include <map>
#include <random>
#include <thread>
#include <utility>

#include "faults/fixture.h"

namespace tensorferry::testing {
namespace {

using Crash = OnEveryPath;
ON_EVERY_PATH(Crash);

TEST_P(Crash, KillingBothSidesGivesEveryByteBack) {
  REQUIRE_PRIVILEGE(CanMount(), "mount a tmpfs");
  const auto dirs = {&node.shm, &node.spill, &other_node.shm, &other_node.spill};
  for (TempDir* dir : dirs) dir->MountTmpfs(64 * kMiB);
  const auto used = [&] {
    std::uint64_t bytes = 0;
    for (const TempDir* dir : dirs) bytes += UsedBytes(dir->path());
    return bytes;
  };
  const std::uint64_t before = used();
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);

  // A view, unread messages, a ticket, and segments that are still inside the handoff socket.
  sender.Deliver(receiver.address(), {.count = 3});
  EXPECT_EQ(receiver.Hold(), path());
  sender.Run([](Self& self) { self->Put({PatternTensor(kMiB, 0)}); });
  receiver.Stop();
  sender.Send(receiver.address(), {.size = 8 * kMiB, .count = 4});
  EXPECT_GE(used(), before + 36 * kMiB);

  sender.Kill();
  receiver.Kill();
  EXPECT_TRUE(Eventually([&] { return used() == before; })) << used();
}

TEST_P(Crash, ASenderStopsStagingForADeadReceiver) {
  SetPeerTimeout(kShortPeerTimeout);
  sending.arena_idle = 100ms;
  receiving.inbox_max = 16 * kMiB;
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  const Text to = receiver.address();
  sender.Deliver(to);
  receiver.Hold();

  receiver.Stop();
  sender.Send(to, {.count = 4, .request = "r1"});
  sender.Start([](Self& self) {
    const Target that_one = self->peers().at(0).peer;
    while (true) self.Send(that_one, {.timeout = 2 * kShortPeerTimeout});
  });
  ASSERT_TRUE(Eventually([&] { return sender.Stat("arena_live_slots") > 8; }));
  receiver.Kill();
  EXPECT_TRUE(Raises<PeerLost>([&] { sender.Finish(); }, {"'receiver'"}));
  EXPECT_TRUE(Raises<PeerLost>([&] { sender.Flush(); }, {"'receiver'", "'r1'", "may or may not"}));
  EXPECT_TRUE(Drains(sender));

  for (int attempt = 0; attempt < 3; ++attempt) {
    EXPECT_TRUE(
        Raises<PeerLost>([&] { sender.Send(to, {.timeout = 50ms}); }, {"nothing was sent"}));
    EXPECT_EQ(sender.Stat("arena_live_slots"), 0);
  }
  EXPECT_TRUE(Eventually([&] { return MappedSegments(sender) == 0; }));
}

// Sizes on both sides of every threshold, by a message's number.
std::uint64_t SizeOf(std::uint64_t number) {
  constexpr std::array<std::uint64_t, 5> kSizes = {128, 5 * kMiB, 20 * kKiB, 300 * kKiB, 2 * kMiB};
  return kSizes[number % kSizes.size()];
}

void SendUntilFinished(Self& self, const Text& to) {
  for (std::uint64_t number = 0; !self.finishing; ++number, ++self.progress) {
    try {
      self.Send(to.str(), {.size = SizeOf(number), .first = number, .timeout = 100ms});
    } catch (const Error& error) {
      EXPECT_TRUE(error.code() == ErrorCode::kPeerLost || error.code() == ErrorCode::kTimeout)
          << error.what();
    }
  }
}

// Holds the last few messages, so that a slot that is reused too soon shows.
void CheckUntilFinished(Self& self) {
  std::map<std::uint64_t, std::uint64_t> least_next;  // By the sender's instance.
  while (!self.finishing) {
    try {
      const auto message = self->TryRecv({.timeout = 20ms});
      if (!message) continue;
      const std::uint64_t number = std::stoull(message->key());
      EXPECT_GE(number, std::exchange(least_next[message->sender().instance], number + 1));
      EXPECT_TRUE(HasPattern((*message)["x"].bytes(), SizeOf(number), number));
      self.held.push_back(*message);
      ++self.progress;
    } catch (const PeerLost&) {
      // A message that its sender's death cut short.
    }
    if (self.held.size() < 4) continue;
    EXPECT_TRUE(Intact(self.held.front()));
    self.held.erase(self.held.begin());
  }
}

class RandomKills : public OnEveryPath {
 protected:
  static constexpr int kRounds = 12;

  RandomKills() {
    SetPeerTimeout(kShortPeerTimeout);
    receiving.inbox_max = 16 * kMiB;
    receiving.arena_idle = 100ms;
  }

  // The pause picks the point of death. Any point must do.
  void KillSoon(Worker& victim) {
    std::this_thread::sleep_for(std::chrono::microseconds(random_() % 30'000));
    victim.Kill();
  }

 private:
  std::mt19937 random_{1};
};
ON_EVERY_PATH(RandomKills);

TEST_P(RandomKills, AReceiverNeverSeesHalfATensor) {
  Worker receiver("receiver", receiving);
  receiver.Start([](Self& self) { CheckUntilFinished(self); });
  for (int round = 0; round < kRounds; ++round) {
    Worker sender("sender", sending);
    sender.Start([to = receiver.address()](Self& self) { SendUntilFinished(self, to); });
    ASSERT_TRUE(receiver.Progresses(round % 4));
    KillSoon(sender);
  }
  ASSERT_TRUE(receiver.Reaches("peer_up", 0));
  ASSERT_TRUE(receiver.Reaches("inbox_messages", 0));
  EXPECT_GT(receiver.Finish(), 0U);
  receiver.Release();
  EXPECT_TRUE(Drains(receiver));
  // A sender that was killed as it connected may be heard from only now.
  EXPECT_TRUE(Eventually([&] {
    receiver.Run([](Self& self) { self->Discard(""); });
    return MappedSegments(receiver) == 0;
  }));
}

TEST_P(RandomKills, ASenderRegainsEverySlot) {
  Worker sender("sender", sending);
  for (int round = 0; round < kRounds; ++round) {
    Worker receiver("receiver", receiving);
    if (round == 0) {
      KeepThePort(receiver);
      sender.Start([to = receiver.address()](Self& self) { SendUntilFinished(self, to); });
    }
    receiver.Start([](Self& self) { CheckUntilFinished(self); });
    ASSERT_TRUE(receiver.Progresses(round % 4));
    KillSoon(receiver);
  }
  sender.Finish();
  EXPECT_TRUE(Drains(sender));
  EXPECT_EQ(sender.Stat("held_bytes"), 0);
  Worker survivor("receiver", receiving);
  ExpectToWork(sender, survivor);
}

TEST_P(Crash, ADeadOwnerFailsAGetAndADeadReaderGivesItsSlotBack) {
  SetPeerTimeout(kShortPeerTimeout);
  Worker reader("reader", sending);
  Worker doomed_reader("doomed", sending);
  receiving.paths = sending.paths;
  Worker owner("owner", receiving);
  const Text at = owner.address();
  owner.Run([](Self& self) { self->Put({PatternTensor(kMiB, 1)}, {.key = "1", .readers = 2}); });
  for (Worker* each : {&doomed_reader, &reader}) {
    each->Run([at](Self& self) { self.held.push_back(self->Get(at.str(), "1")); });
  }
  doomed_reader.Kill();
  reader.Release();
  EXPECT_TRUE(Drains(owner));

  reader.Start([at](Self& self) { self->Get(at.str(), "never put", {.timeout = 5s}); });
  owner.Kill();
  EXPECT_TRUE(Raises<PeerLost>([&] { reader.Finish(); }));
}

}  // namespace
}  // namespace tensorferry::testing
