// Gaps and queued sends whose receiver is late, or is named in more than one way.

#include <thread>

#include "faults/fixture.h"

namespace tensorferry::testing {
namespace {

// Longer than an address is dialled after the last call for it.
constexpr Duration kAfterTheLastDial = 6s;

Delivery SendKey(Self& self, const Target& to, std::uint64_t seed, Duration timeout,
                 const char* request = "r") {
  return self->Send(
      to, {PatternTensor(kKiB, seed)},
      {.request_id = request, .key = std::to_string(seed), .timeout = timeout, .blocking = false});
}

void FailToSend(Worker& sender, const Text& to, std::uint64_t seed) {
  sender.Run([=](Self& self) { EXPECT_THROW(SendKey(self, to.str(), seed, 20ms).Wait(), Error); });
}

class OwedGap : public OnEveryPath {
 protected:
  // The address at which the receiver will be, once it starts.
  Text Reserve() {
    const Worker earlier("receiver", receiving);
    KeepThePort(earlier);
    return earlier.address();
  }
};
INSTANTIATE_TEST_SUITE_P(, OwedGap, ::testing::Values(Path::kShm, Path::kInline), PathName);

TEST_P(OwedGap, ReachesAReceiverThatStartsLateAndOnlyListens) {
  const Text to = Reserve();
  Worker sender("sender", sending);
  FailToSend(sender, to, 1);
  std::this_thread::sleep_for(kAfterTheLastDial);
  Worker receiver("receiver", receiving);
  EXPECT_EQ(receiver.ReceiveOrMiss({.size = kKiB, .first = 1, .request = "r"}), 1U);
}

TEST_P(OwedGap, ComesBeforeAReplyToTheSamePeerAsSender) {
  sending.ttl = 100ms;  // So that it soon stops looking for the receiver itself.
  sending.listen = kAnyPort;
  const Text to = Reserve();
  Worker sender("sender", sending);
  FailToSend(sender, to, 1);
  std::this_thread::sleep_for(kAfterTheLastDial);
  Worker receiver("receiver", receiving);
  receiver.Deliver(sender.address());
  sender.Run([](Self& self) {
    self->Send(self->Recv().sender(), {PatternTensor(kKiB, 2)},
               {.request_id = "r", .key = "2", .ttl = 10min});
  });
  EXPECT_EQ(receiver.ReceiveOrMiss({.size = kKiB, .first = 1, .request = "r"}), 1U);
  receiver.Receive({.size = kKiB, .first = 2, .request = "r"});
}

TEST_P(OwedGap, GivesWayToTheCancelOfItsRequest) {
  const Text to = Reserve();
  Worker sender("sender", sending);
  FailToSend(sender, to, 1);
  sender.Run([](Self& self) { self->Cancel("r"); });
  Worker receiver("receiver", receiving);
  receiver.Run([](Self& self) {
    EXPECT_TRUE(Raises<Cancelled>([&] { self->Recv({.request_id = "r", .timeout = 30s}); }));
    EXPECT_FALSE(self->TryRecv());
  });
}

TEST_F(Faults, SendsByAddressAndByNameKeepTheirOrder) {
  receiving.listen = kAnyPort;
  Worker receiver("receiver", receiving);
  for (int round = 0; round < 10; ++round) {
    Worker sender("sender", sending);
    sender.Run([to = receiver.address()](Self& self) {
      SendKey(self, to.str(), 0, 30s);
      SendKey(self, "receiver", 1, 30s);
      self->Flush();
    });
    receiver.Run([](Self& self) {
      for (const char* key : {"0", "1"}) EXPECT_EQ(self->Recv({.timeout = 30s}).key(), key);
    });
  }
}

TEST_F(Faults, ASendBehindOneThatWaitsKeepsItsOwnTimeoutAndCancel) {
  Worker sender("sender", sending);
  sender.Run([](Self& self) {
    const Delivery first = SendKey(self, "receiver", 0, 10min);
    const Delivery hasty = SendKey(self, "receiver", 1, 20ms);
    const Delivery unwanted = SendKey(self, "receiver", 9, 10min, "other");
    SendKey(self, "receiver", 2, 10min);
    self->Cancel("other");
    EXPECT_TRUE(Eventually([&] { return hasty.done() && unwanted.done(); }));
    EXPECT_TRUE(Raises<Timeout>([&] { hasty.Wait(0s); }, {"within 20ms"}));
    EXPECT_TRUE(Raises<Cancelled>([&] { unwanted.Wait(0s); }));
    EXPECT_FALSE(first.done());
  });
  Worker receiver("receiver", receiving);
  receiver.Receive({.size = kKiB, .request = "r"});
  EXPECT_EQ(receiver.ReceiveOrMiss({.size = kKiB, .first = 1, .request = "r"}), 1U);
  receiver.Receive({.size = kKiB, .first = 2, .request = "r"});
}

TEST_P(OwedGap, ACloseWithNoTimeStillTellsOfEveryUnreadMessage) {
  static constexpr int kCount = 1000;
  const Sandbox& place = GetParam() == Path::kShm ? node : other_node;
  Worker sender("sender", sending);
  // In the sender's process, so that it can hold the deliveries while the other closes.
  sender.Run([&place](Self& self) {
    Config config = place.config();
    config.listen = kAnyPort;
    Endpoint receiver("receiver", config);
    std::vector<Delivery> deliveries;
    deliveries.reserve(kCount);
    for (int i = 0; i < kCount; ++i) deliveries.push_back(self->Send(receiver.address(), {}));
    self->Flush();
    receiver.Close(0s);
    EXPECT_TRUE(Eventually([&] { return self->peers().empty(); }));
    EXPECT_EQ(std::ranges::count_if(
                  deliveries, [](const Delivery& one) { return one.Outcomes()[0].has_value(); }),
              kCount);
  });
}

TEST_P(OwedGap, ASenderThatIsStoppedDuringACloseStillHearsOfItsUnreadMessages) {
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  sender.Deliver(receiver.address(), {.size = 100, .count = 10});
  sender.Stop();
  receiver.Start([](Self& self) { self->Close(); });
  std::this_thread::sleep_for(1500ms);
  sender.Continue();
  receiver.Finish();
  EXPECT_TRUE(Raises<PeerLost>([&] { sender.Flush(); }, {"'receiver'", "closed"}));
}

}  // namespace
}  // namespace tensorferry::testing
