// Peers that are stopped, or that do not read.

#include "faults/fixture.h"
#include "support/sanitizers.h"

namespace tensorferry::testing {
namespace {

using Stall = OnEveryPath;
ON_EVERY_PATH(Stall);

TEST_P(Stall, OneStoppedReceiverOfThreeDelaysOnlyItself) {
  SetPeerTimeout(kLongPeerTimeout);
  receiving.inbox_max = 4 * kMiB;
  Worker sender("sender", sending);
  Worker left("left", receiving);
  Worker stopped("stopped", receiving);
  Worker right("right", receiving);
  ExpectToWork(sender, stopped);
  const Text to = stopped.address();
  sender.Deliver(to, {.size = 0});  // Its acknowledgement brings the credit up to date.
  stopped.Receive({.size = 0});
  stopped.Stop();
  sender.Send(to, {.count = 4});
  EXPECT_TRUE(
      Raises<Timeout>([&] { sender.Send(to, {.timeout = 50ms}); }, {"'stopped'", "inbox.max"}));
  EXPECT_TRUE(Raises<Timeout>([&] { sender.Flush(50ms); }, {"waiting for 'stopped'"}));

  // All this passes while another thread waits for the stopped peer, with no end in sight.
  sender.Start([to](Self& self) { self.Send(to.str(), {.first = 4, .timeout = 10min}); });
  for (int round = 0; round < 20; ++round) {
    for (Worker* other : {&left, &right}) ExpectToWork(sender, *other);
  }
  EXPECT_TRUE(sender.Reaches("arena_live_slots", 4));
  EXPECT_EQ(sender.Stat("spills_total"), 0);

  stopped.Continue();
  EXPECT_EQ(stopped.Receive({.count = 5}), path());
  sender.Finish();
}

TEST_P(Stall, APeerStoppedPastEveryTimeoutNeverSeesOtherBytes) {
  SetPeerTimeout(kShortPeerTimeout);
  sending.arena_idle = 50ms;
  Worker sender("sender", sending);
  Worker sleeper("sleeper", receiving);
  Worker other("other", receiving);
  const Text to = sleeper.address();

  // Two views, two messages that will expire in its inbox, and two that it has not taken in.
  sender.Deliver(to, {.count = 2});
  EXPECT_EQ(sleeper.Hold({.count = 2}), path());
  sender.Run([to](Self& self) {
    for (const int seed : {2, 3}) {
      self->Send(to.str(), {PatternTensor(kMiB, seed)}, {.key = std::to_string(seed), .ttl = 1s})
          .Wait();
    }
  });
  sleeper.Stop();
  sender.Send(to, {.first = 4, .count = 2});

  while (sender.Stat("peer_up", "sleeper") == 1) ExpectToWork(sender, other);
  EXPECT_TRUE(Raises<PeerLost>([&] { sender.Flush(); }, {"'sleeper'", "peer_timeout"}));
  sender.Deliver(other.address(), {.first = 100, .count = 16});  // Over whatever was freed.
  other.Receive({.first = 100, .count = 16});

  sleeper.Continue();
  EXPECT_EQ(sleeper.ReceiveOrMiss({.first = 2, .count = 2}), 2U);
  sleeper.ReceiveOrMiss({.first = 4, .count = 2});
  ExpectToWork(sender, sleeper);
  sleeper.Release();
  EXPECT_TRUE(Drains(sender));
  EXPECT_TRUE(Drains(sleeper));
}

TEST_P(Stall, AViewOutlastsItsTtlAndAStoppedSenderThatThenCarriesOn) {
  SetPeerTimeout(kShortPeerTimeout);
  sending.ttl = 1s;
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  sender.Deliver(receiver.address());
  receiver.Hold();

  sender.Stop();
  EXPECT_TRUE(receiver.Reaches("peer_up", 0));
  sender.Continue();
  for (int round = 0; round < 8; ++round) ExpectToWork(sender, receiver);
  EXPECT_EQ(receiver.Stat("expired_total"), 0);
  receiver.Release();
  EXPECT_TRUE(Drains(sender));
}

TEST_P(Stall, MoreSegmentsThanMayBeInFlightWaitForAStoppedPeer) {
  SetPeerTimeout(kLongPeerTimeout);
  sending.arena_segment = kMiB;
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  ExpectToWork(sender, receiver);

  receiver.Stop();
  const Batch batch{.size = 2 * kMiB, .count = 24};  // Each needs a segment of its own.
  sender.Send(receiver.address(), batch);
  EXPECT_GE(MappedSegments(sender), batch.count);
  receiver.Continue();
  EXPECT_EQ(receiver.Receive(batch), path());
  EXPECT_TRUE(Drains(sender));
}

TEST_P(Stall, AWaitForTheWrongRequestNamesBothAndTheOtherExpires) {
  sending.ttl = 1s;
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  sender.Deliver(receiver.address(), {.request = "a-1"});
  EXPECT_TRUE(Raises<Timeout>([&] { receiver.Receive({.request = "a-2", .timeout = 10ms}); },
                              {"request 'a-2'", "request 'a-1'"}));

  EXPECT_TRUE(sender.Reaches("errors_total", 1, "expired"));
  EXPECT_TRUE(Raises<Expired>([&] { sender.Flush(); }, {"'a-1'", "'receiver'"}));
  EXPECT_TRUE(Drains(sender));
  EXPECT_TRUE(Drains(receiver));
  EXPECT_EQ(receiver.ReceiveOrMiss({.request = "a-1"}), 1U);
}

// Under a sanitizer a flood takes minutes, and resident memory means nothing.
#ifndef UNDER_SANITIZER

// Small messages ride in their descriptors, unless `paths` forbids that.
class Flood : public OnEveryPath {
 protected:
  static constexpr std::uint64_t kSends = 100'000;
  static constexpr std::uint64_t kInboxMessages = 65'536;
  static constexpr std::uint64_t kSize = 128;

  Flood() { sending.paths = {path()}; }
};
INSTANTIATE_TEST_SUITE_P(, Flood, ::testing::Values(Path::kShm, Path::kInline), PathName);

TEST_P(Flood, SendsPastAFullInboxAreRefusedAndTakeNoMemory) {
  SetPeerTimeout(kLongPeerTimeout);
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  const Text to = receiver.address();
  sender.Deliver(to, {.size = kSize, .count = kInboxMessages});

  const std::uint64_t refused = sender.Run([to](Self& self) {
    const TensorRef tensor = PatternTensor(kSize, 0);
    std::uint64_t count = 0;
    for (std::uint64_t i = kInboxMessages; i < kSends; ++i) {
      const auto send = [&] { self->Send(to.str(), {tensor}, {.timeout = 0s}); };
      count += Raises<Timeout>(send, {"'receiver' has 65536 unread"}) ? 1 : 0;
    }
    return count;
  });
  EXPECT_EQ(refused, kSends - kInboxMessages);
  EXPECT_EQ(receiver.Stat("inbox_messages"), kInboxMessages);
  for (const Worker* each : {&sender, &receiver})
    EXPECT_LT(StatusBytes(*each, "VmHWM:"), 200 * kMiB);

  EXPECT_EQ(receiver.Receive({.size = kSize, .count = kInboxMessages}), path());
  EXPECT_TRUE(Drains(sender));
}

TEST_F(Faults, EveryMessageOfAFloodThatExpiresUnreadIsReportedOnBothSides) {
  constexpr std::uint64_t kCount = 70'000;  // More gaps than an inbox keeps one by one.
  SetPeerTimeout(kLongPeerTimeout);
  sending.ttl = 10ms;
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  sender.Send("receiver", {.size = 8, .count = kCount});
  EXPECT_TRUE(sender.Reaches("errors_total", kCount, "expired"));
  EXPECT_TRUE(Raises<Expired>([&] { sender.Flush(); }, {"and 69999 more"}));

  EXPECT_TRUE(Raises<Expired>([&] { receiver.Receive(); }, {"4464 messages from 'sender'"}));
  EXPECT_EQ(receiver.ReceiveOrMiss({.first = 4464, .count = 10}), 10U);
}

#endif

}  // namespace
}  // namespace tensorferry::testing
