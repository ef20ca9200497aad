// What each side is told when the other closes or dies.

#include <memory>
#include <thread>
#include <tuple>

#include "faults/fixture.h"

namespace tensorferry::testing {
namespace {

using Departure = OnEveryPath;
ON_EVERY_PATH(Departure);

TEST_P(Departure, ASenderLearnsWhichMessagesAClosingReceiverLeftUnread) {
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  const Text to = receiver.address();
  sender.Deliver(to, {.count = 3});
  sender.Start([to](Self& self) {
    const Delivery last = self.Send(to.str(), {.first = 3});
    last.Wait();
    ++self.progress;
    ASSERT_TRUE(Eventually([&] { return self.finishing.load(); }));
    EXPECT_TRUE(Raises<PeerLost>([&] { last.Wait(); }, {"without reading", "(key '3')"}));
  });
  ASSERT_TRUE(receiver.Reaches("inbox_messages", 4));
  ASSERT_TRUE(
      Eventually([&] { return sender.Run([](Self& self) { return self.progress != 0; }); }));
  receiver.Receive();
  receiver.Exit();

  ASSERT_TRUE(sender.Reaches("errors_total", 3, "peer_lost"));
  sender.Finish();
  EXPECT_TRUE(Raises<PeerLost>([&] { sender.Flush(); }, {"(key '1')", "1 more", "(key '2')"}));
  sender.Flush();
}

TEST_P(Departure, AReceiveOfARequestEndsOnceWhenItsSenderIsKilled) {
  SetPeerTimeout(kShortPeerTimeout);
  Worker sender("sender", sending);
  Worker other("other", sending);
  Worker receiver("receiver", receiving);
  for (const char* request : {"waiting", "later"}) {
    sender.Deliver(receiver.address(), {.request = request});
    receiver.Receive({.request = request});
  }
  receiver.Start([](Self& self) {
    EXPECT_TRUE(Raises<PeerLost>([&] { self.Receive({.request = "waiting"}); }, {"'sender'"}));
  });
  sender.Kill();
  receiver.Finish();
  EXPECT_TRUE(Raises<PeerLost>([&] { receiver.Receive({.request = "later"}); }, {"'later'"}));

  for (const char* request : {"waiting", "later", "unrelated"})
    EXPECT_TRUE(Raises<Timeout>([&] { receiver.Receive({.request = request, .timeout = 1ms}); }));
  other.Deliver(receiver.address(), {.request = "later"});
  receiver.Receive({.request = "later"});
}

TEST_F(Faults, ASenderThatClosesEndsOnlyAReceiveThatCouldWaitForEver) {
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  sender.Deliver("receiver", {.request = "r"});
  sender.Exit();
  ASSERT_TRUE(receiver.Reaches("peer_up", 0));
  receiver.Receive({.request = "r"});
  EXPECT_TRUE(Raises<Timeout>([&] { receiver.Receive({.request = "r", .timeout = 1ms}); }));
  receiver.Start([](Self& self) {
    EXPECT_TRUE(Raises<PeerLost>([&] { self->Recv({.request_id = "r"}); }, {"has closed"}));
    self.progress = 1;
  });
  ASSERT_TRUE(
      Eventually([&] { return receiver.Run([](Self& self) { return self.progress != 0; }); }));
  receiver.Finish();
}

// The caller wakes to a connection that has ended, with the goodbye unread in it.
TEST_P(Departure, APeerThatWasStoppedStillHearsTheGoodbye) {
  for (const bool past_peer_timeout : {false, true}) {
    SetPeerTimeout(past_peer_timeout ? kShortPeerTimeout : kLongPeerTimeout);
    Worker caller("caller", sending);
    Worker leaver("leaver", receiving);
    ExpectToWork(caller, leaver);
    caller.Stop();
    leaver.Exit();
    if (past_peer_timeout) std::this_thread::sleep_for(kShortPeerTimeout);
    caller.Continue();
    EXPECT_TRUE(Raises<PeerLost>(
        [&] { caller.Run([](Self& self) { self->Recv({.sender = "leaver", .timeout = 20s}); }); },
        {"has closed"}));
  }
}

TEST_F(Faults, AGetThatIsWaitingWhenItsEndpointClosesSaysSo) {
  Worker owner("owner", sending);
  for (int round = 0; round < 10; ++round) {
    Worker reader("reader", receiving);
    ExpectToWork(reader, owner);
    reader.Start(
        [](Self& self) { EXPECT_TRUE(Raises<Closed>([&] { self->Get("owner", "never"); })); });
    ExpectToWork(reader, owner);
    reader.Run([](Self& self) { self->Close(0s); });
    reader.Finish();
  }
}

TEST_P(Departure, ASenderThatClosesWithMessagesInFlightDoesNotBlameATimeout) {
  SetPeerTimeout(kLongPeerTimeout);
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  ExpectToWork(sender, receiver);
  receiver.Stop();
  sender.Send(receiver.address(), {.count = 3});
  EXPECT_TRUE(Raises<PeerLost>([&] { sender.Run([](Self& self) { self->Close(20ms); }); },
                               {"when this endpoint closed"}));
  receiver.Continue();
  if (path() == Path::kInline) {
    EXPECT_TRUE(Raises<PeerLost>([&] { receiver.Receive(); }, {"has closed"}));
  } else {
    receiver.Receive({.count = 3});
  }
}

TEST_P(Departure, ANonBlockingSendMayHoldTheLastReferenceToItsEndpoint) {
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  receiver.Stop();
  sender.Run([to = receiver.address()](Self& self) {
    const std::shared_ptr<Endpoint> endpoint(new Endpoint(std::move(self.endpoint.value())),
                                             [&self](const Endpoint* last) {
                                               delete last;
                                               ++self.progress;
                                             });
    for (const int seed : {0, 1}) {
      TensorRef tensor = PatternTensor(kMiB, seed);
      if (seed == 0)
        tensor.owner = std::make_shared<std::tuple<decltype(tensor.owner), decltype(endpoint)>>(
            tensor.owner, endpoint);
      endpoint->Send(to.str(), {tensor}, {.key = std::to_string(seed), .blocking = false});
    }
  });
  receiver.Continue();
  receiver.Receive({.count = 2, .timeout = 20s});
  EXPECT_TRUE(
      Eventually([&] { return sender.Run([](Self& self) { return self.progress != 0; }); }));
  sender.Exit();
}

}  // namespace
}  // namespace tensorferry::testing
