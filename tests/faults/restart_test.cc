// Peers that start late, exit and come back.

#include <thread>

#include "faults/fixture.h"

namespace tensorferry::testing {
namespace {

using Restart = OnEveryPath;
ON_EVERY_PATH(Restart);

TEST_P(Restart, ASendWaitsForAPeerThatStartsLate) {
  const Text to = [&] {
    Worker scout("receiver", receiving);
    KeepThePort(scout);
    return scout.address();
  }();
  Worker sender("sender", sending);
  EXPECT_TRUE(
      Raises<Timeout>([&] { sender.Send(to, {.first = 99, .timeout = 100ms}); }, {"no endpoint"}));
  sender.Start([to](Self& self) { self.Send(to.str(), {.count = 3}).Wait(); });

  Worker receiver("receiver", receiving);
  EXPECT_EQ(receiver.Receive({.count = 3}), path());
  sender.Finish();
}

TEST_P(Restart, FiftyRestartsUnderOneNameLeaveNothingBehind) {
  receiving.paths = sending.paths;
  sending.arena_idle = 200ms;
  Worker survivor("survivor", sending);
  const auto live_once = [&](std::uint64_t life) {
    Worker peer("peer", receiving);
    KeepThePort(peer);
    const Batch batch{.size = 256 * kKiB, .first = life};
    try {
      survivor.Deliver(peer.address(), batch);
    } catch (const PeerLost&) {
      // It has overtaken the news of the last one's death, and gone to that one.
      survivor.Deliver(peer.address(), batch);
    }
    EXPECT_EQ(peer.Hold(batch), path());
    peer.Run([batch](Self& self) { self.Send(self.held.back().sender(), batch).Wait(); });
    EXPECT_EQ(survivor.Receive(batch), path());
    life % 3 == 2 ? peer.Exit() : peer.Kill();
  };
  const auto is_bare = [&] {
    return survivor.Stat("pinned_bytes") == 0 && MappedSegments(survivor) == 0;
  };

  live_once(0);
  ASSERT_TRUE(Eventually(is_bare));
  const std::size_t descriptors = OpenDescriptors(survivor);
  const std::size_t files = RunDirFiles().size();
  for (std::uint64_t life = 1; life <= 50; ++life) live_once(life);

  EXPECT_TRUE(Eventually(is_bare));
  // A dial that is between two attempts has fewer sockets open.
  EXPECT_TRUE(Eventually([&] { return OpenDescriptors(survivor) <= descriptors; }));
  EXPECT_LE(RunDirFiles().size(), files);
  EXPECT_LE(survivor.Run([](Self& self) { return self->peers().size(); }), 1U);
}

TEST_P(Restart, AReplyToAnEarlierInstanceNeverReachesItsSuccessor) {
  SetPeerTimeout(kShortPeerTimeout);
  sending.listen = receiving.listen;
  Worker receiver("receiver", receiving);
  Worker first("sender", sending);
  if (!sending.listen.empty()) sending.listen = first.address().str();
  first.Deliver(receiver.address());
  receiver.Hold();
  first.Kill();

  Worker second("sender", sending);
  EXPECT_TRUE(Raises<PeerLost>(
      [&] { receiver.Run([](Self& self) { self.Send(self.held[0].sender(), {}).Wait(); }); },
      {"'sender'"}));
  ExpectToWork(receiver, second);
  receiver.Release();
}

using Exit = OnEveryPath;
ON_EVERY_PATH(Exit);

TEST_P(Exit, ASenderThatExitsAtOnceHasDelivered) {
  Worker receiver("receiver", receiving);
  Worker sender("sender", sending);
  sender.Run([to = receiver.address()](Self& self) {
    for (std::uint64_t seed = 0; seed < 8; ++seed) {
      self->Send(to.str(), {PatternTensor(3 * kMiB, seed)}, {.blocking = false});
    }
  });
  sender.Exit();
  EXPECT_EQ(receiver.Receive({.size = 3 * kMiB, .count = 8}), path());
}

TEST_P(Exit, UnreadMessagesOutliveATerminatedSender) {
  SetPeerTimeout(kShortPeerTimeout);
  Worker receiver("receiver", receiving);
  Worker sender("sender", sending);
  sender.Deliver(receiver.address(), {.count = 5});
  sender.Kill(SIGTERM);
  ASSERT_TRUE(receiver.Reaches("peer_up", 0));

  EXPECT_EQ(receiver.Receive({.count = 5}), path());
  EXPECT_TRUE(Raises<PeerLost>(
      [&] { receiver.Run([](Self& self) { self->Recv({.sender = "sender", .timeout = 30s}); }); },
      {"'sender'"}));
}

TEST_P(Exit, AReceiverThatLeavesWithUnreadMessagesGivesThemBack) {
  Worker sender("sender", sending);
  for (const bool terminated : {true, false}) {
    Worker receiver("receiver", receiving);
    sender.Deliver(receiver.address(), {.count = 5});
    receiver.Hold();
    terminated ? receiver.Kill(SIGTERM) : receiver.Exit();
    EXPECT_TRUE(Drains(sender));
  }
}

TEST_P(Exit, CloseGivesUpOnAStoppedPeerAndNamesIt) {
  SetPeerTimeout(kLongPeerTimeout);
  Worker receiver("receiver", receiving);
  Worker sender("sender", sending);
  sender.Deliver(receiver.address());
  receiver.Hold();
  receiver.Stop();
  const Batch batch{.size = 4 * kMiB, .first = 1, .count = 4};
  sender.Send(receiver.address(), batch);

  EXPECT_TRUE(Raises<PeerLost>([&] { sender.Run([](Self& self) { self->Close(200ms); }); },
                               {"'receiver'", "4 sends"}));
  sender.Exit();
  receiver.Continue();
  receiver.ReceiveOrMiss(batch);
  receiver.Release();
}

}  // namespace
}  // namespace tensorferry::testing
