// Sends that were accepted and then failed, and the gaps that they must leave.

#include "faults/fixture.h"
#include "support/sanitizers.h"

namespace tensorferry::testing {
namespace {

using FailedSend = OnEveryPath;
ON_EVERY_PATH(FailedSend);

Delivery SendLater(Self& self, const std::vector<Target>& to, const Batch& batch) {
  return self->SendToAll(to, {PatternTensor(batch.size, batch.first)},
                         {.request_id = batch.request.str(),
                          .key = std::to_string(batch.first),
                          .timeout = batch.timeout,
                          .blocking = false});
}

// Sends one message to both, and expects only the second to fail.
void SendWithoutSecond(Worker& sender, const Text& first, const Text& second, std::uint64_t seed) {
  sender.Run([=](Self& self) {
    const Delivery delivery =
        self->SendToAll({first.str(), second.str()}, {PatternTensor(kMiB, seed)},
                        {.request_id = "r", .key = std::to_string(seed), .timeout = 20s});
    EXPECT_TRUE(Raises<PeerLost>([&] { delivery.Wait(); }));
  });
}

void DeliverToBoth(Worker& sender, const Text& first, const Text& second, std::uint64_t seed) {
  sender.Run([=](Self& self) {
    self->SendToAll({first.str(), second.str()}, {PatternTensor(kMiB, seed)},
                    {.request_id = "r", .key = std::to_string(seed)})
        .Wait();
  });
}

TEST_P(FailedSend, EachThatTimesOutOnAFullInboxLeavesAGap) {
  receiving.inbox_max = kMiB;
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  const Text to = receiver.address();
  sender.Deliver(to, {.size = 700'000, .request = "r"});
  sender.Run([to](Self& self) {
    for (const std::uint64_t seed : {1, 2, 3}) {
      const Delivery delivery = SendLater(self, {to.str()}, {700'000, seed, 1, "r", 20ms});
      EXPECT_TRUE(Raises<Timeout>([&] { delivery.Wait(); }, {"inbox.max"}));
    }
    SendLater(self, {to.str()}, {700'000, 4, 1, "r"});
  });
  receiver.Receive({.size = 700'000, .request = "r"});
  EXPECT_EQ(receiver.ReceiveOrMiss({.size = 700'000, .first = 1, .count = 3, .request = "r"}), 3U);
  receiver.Receive({.size = 700'000, .first = 4, .request = "r"});
  sender.Flush();
}

TEST_P(FailedSend, AGapWaitsBehindAnEarlierSendThatIsStillUnderWay) {
  receiving.inbox_max = kMiB;
  Worker sender("sender", sending);
  Worker other("other", receiving);
  Worker receiver("receiver", receiving);
  const Text to = receiver.address();
  sender.Deliver(to);
  sender.Run([to, first = other.address()](Self& self) {
    SendLater(self, {to.str()}, {.first = 1, .timeout = 10min});
    const Delivery later = SendLater(self, {first.str(), to.str()}, {.first = 2, .timeout = 20ms});
    EXPECT_TRUE(Raises<Timeout>([&] { later.Wait(); }));
  });
  receiver.Receive({.count = 2});
  EXPECT_EQ(receiver.ReceiveOrMiss({.first = 2}), 1U);
  EXPECT_EQ(other.ReceiveOrMiss({.first = 2}), 1U);
}

TEST_F(Faults, ASendThatFindsNoRoomOrNoReceiverYetLeavesAGap) {
  sending.arena_max = 4 * kMiB;
  sending.on_full = OnFull::kWait;
  Worker sender("sender", sending);
  sender.Run([](Self& self) {
    EXPECT_TRUE(Raises<Timeout>([&] { SendLater(self, {"late"}, {.timeout = 20ms}).Wait(); }));
  });
  Worker late("late", receiving);
  sender.Run([](Self& self) {
    const Delivery delivery = SendLater(self, {"late"}, {.size = 8 * kMiB, .first = 1});
    EXPECT_TRUE(Raises<Exhausted>([&] { delivery.Wait(); }));
  });
  sender.Deliver("late", {.first = 2});
  EXPECT_EQ(late.ReceiveOrMiss({}), 1U);
  EXPECT_TRUE(Raises<Exhausted>([&] { late.Receive(); }, {"(key '1')", "arena.max"}));
  late.Receive({.first = 2});
}

TEST_P(FailedSend, OneThatItsSendersCloseCutsShortLeavesAGap) {
  receiving.inbox_max = kMiB;
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  sender.Deliver(receiver.address());
  sender.Run([to = receiver.address()](Self& self) {
    SendLater(self, {to.str()}, {.first = 1});
    EXPECT_THROW(self->Close(20ms), Error);
  });
  receiver.Receive();
  EXPECT_TRUE(Raises<PeerLost>([&] { receiver.Receive(); }, {"(key '1')", "closed first"}));
}

TEST_P(FailedSend, AReceiverThatWasLostAmongSeveralFindsAGapForEach) {
  SetPeerTimeout(kShortPeerTimeout);
  Worker sender("sender", sending);
  Worker a("a", receiving);
  Worker b("b", receiving);
  DeliverToBoth(sender, a.address(), b.address(), 0);
  b.Stop();
  ASSERT_TRUE(sender.Reaches("peer_up", 0, "b"));
  for (const int seed : {1, 2, 3}) SendWithoutSecond(sender, a.address(), b.address(), seed);
  b.Continue();
  ASSERT_TRUE(sender.Reaches("peer_up", 1, "b"));
  for (const int seed : {4, 5}) DeliverToBoth(sender, a.address(), b.address(), seed);

  a.Receive({.count = 6, .request = "r"});
  b.Receive({.request = "r"});
  EXPECT_EQ(b.ReceiveOrMiss({.first = 1, .count = 3, .request = "r"}), 3U);
  b.Receive({.first = 4, .count = 2, .request = "r"});
}

TEST_P(FailedSend, AReceiverThatHasGoneFailsAloneAndItsSuccessorFindsTheGaps) {
  SetPeerTimeout(kShortPeerTimeout);
  Worker sender("sender", sending);
  Worker a("a", receiving);
  std::optional<Worker> b(std::in_place, "b", receiving);
  KeepThePort(*b);
  const Text to = b->address();
  std::uint64_t seed = 0;
  for (const bool killed : {true, false}) {
    DeliverToBoth(sender, a.address(), to, seed);
    b->Receive({.first = seed++});
    killed ? b->Kill() : b->Exit();
    ASSERT_TRUE(sender.Reaches("peer_up", 0, "b"));
    SendWithoutSecond(sender, a.address(), to, seed++);

    b.emplace("b", receiving);
    sender.Deliver(to, {.first = 100});
    EXPECT_EQ(b->ReceiveOrMiss({.first = seed - 1}), 1U);
    b->Receive({.first = 100});
  }
  a.Receive({.count = seed});
}

TEST_F(Faults, AReceiverThatHasRestartedAndReachedUsIsNotSkipped) {
  Use(Path::kInline);
  SetPeerTimeout(kShortPeerTimeout);
  sending.listen = kAnyPort;
  Worker sender("sender", sending);
  Worker a("a", receiving);
  std::optional<Worker> b(std::in_place, "b", receiving);
  KeepThePort(*b);
  const Text to = b->address();
  DeliverToBoth(sender, a.address(), to, 0);
  for (std::uint64_t seed = 1; seed <= 2; ++seed) {
    b->Kill();
    ASSERT_TRUE(sender.Reaches("peer_up", 0, "b"));
    b.emplace("b", receiving);
    b->Deliver(sender.address(), {.size = 0});
    DeliverToBoth(sender, a.address(), to, seed);
    b->Receive({.first = seed});
  }
}

// Under a sanitizer a flood takes minutes.
#ifndef UNDER_SANITIZER

TEST_F(Faults, AReceiveThatNamesARequestSeesItsGapAmongMoreThanAreKeptApart) {
  SetPeerTimeout(kLongPeerTimeout);
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  sender.Run([](Self& self) {
    self->Send("receiver", {}, {.request_id = "early", .ttl = 1ms});
    for (int i = 0; i < 66'000; ++i) self->Send("receiver", {}, {.ttl = 1ms});
  });
  ASSERT_TRUE(receiver.Reaches("expired_total", 66'001));
  sender.Send("receiver", {.first = 1, .request = "early"});
  sender.Send("receiver", {.request = "whole"});
  EXPECT_TRUE(Raises<Expired>([&] { receiver.Receive({.first = 1, .request = "early"}); }));
  receiver.Receive({.first = 1, .request = "early"});
  receiver.Receive({.request = "whole"});
}

TEST_F(Faults, MoreFailedSendsThanAreKeptApartStillShowInEachRequest) {
  Worker sender("sender", sending);
  sender.Run([](Self& self) {
    for (int i = 0; i < 65'600; ++i) {
      self->Send("late", {},
                 {.request_id = i < 65'590 ? "" : "r", .timeout = 0s, .blocking = false});
      if (i % 4096 == 0) {
        EXPECT_TRUE(Raises<Expired>([&] { self->Flush(); }));
      }
    }
    EXPECT_TRUE(Raises<Expired>([&] { self->Flush(); }));
  });
  Worker late("late", receiving);
  sender.Deliver("late", {.request = "r"});
  EXPECT_TRUE(Raises<Expired>([&] { late.Receive({.request = "r"}); }, {"too many"}));
  late.Receive({.request = "r"});
}

#endif

}  // namespace
}  // namespace tensorferry::testing
