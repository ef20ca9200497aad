// TTL, cancel and discard.

#include <algorithm>
#include <future>
#include <thread>

#include "conformance/fixture.h"

namespace tensorferry::testing {
namespace {

TEST_P(Conformance, ReportsAnExpiryOnceInItsPlace) {
  Send(kMiB, 1, {.request_id = "r"});
  Send(kMiB, 2, {.request_id = "r", .key = "late", .ttl = 1ms});
  Send(kMiB, 3, {.request_id = "r"}).Wait();
  EXPECT_TRUE(Reaches(receiver(), "expired_total", 1));

  EXPECT_FALSE(receiver().TryRecv({.request_id = "another"}));
  EXPECT_TRUE(Receives(kMiB, 1));
  EXPECT_TRUE(
      Raises<Expired>([&] { Recv({.request_id = "r"}); }, {"'r'", "'late'", "'sender'", "1ms"}));
  EXPECT_TRUE(Receives(kMiB, 3));
  EXPECT_TRUE(AllSlotsReturn());

  EXPECT_TRUE(Reaches(sender(), "errors_total", 1));
  EXPECT_TRUE(Raises<Expired>([&] { sender().Flush(); }, {"'late'", "'receiver'"}));
  sender().Flush();
}

TEST_P(Conformance, ReturnsCreditAtExpiry) {
  receiver_config.inbox_max = kMiB;
  for (std::uint64_t seed = 0; seed < 3; ++seed) Send(kMiB, seed, {.ttl = 1ms});
  EXPECT_TRUE(AllSlotsReturn());
  EXPECT_TRUE(Reaches(sender(), "errors_total", 3));
  EXPECT_TRUE(Raises<Expired>([&] { sender().Close(); }, {"2 more"}));
}

TEST_P(Conformance, NamesWhatWaitsWhenAReceiveTimesOut) {
  Send(kMiB, 1, {.request_id = "a-1"}).Wait();
  EXPECT_TRUE(Raises<Timeout>([&] { Recv({.request_id = "a-2", .timeout = 10ms}); },
                              {"'a-2'", "'a-1'", "'sender'"}));
  EXPECT_TRUE(Receives(kMiB, 1));
}

TEST_P(Conformance, CancelsARequestOnBothSides) {
  for (const bool at_sender : {true, false}) {
    const std::string request = at_sender ? "by sender" : "by receiver";
    Send(kMiB, 1, {.request_id = request});
    const Tensor held = Recv()["x"];
    Send(kMiB, 2, {.request_id = request});
    Send(kMiB, 3, {.request_id = "kept"}).Wait();
    const std::string ticket = sender().Put({Source(kMiB, 4)}, {.request_id = request});
    auto waiter =
        std::async(std::launch::async, [&] { Recv({.request_id = request, .key = "never"}); });
    auto senders_waiter = std::async(
        std::launch::async, [&] { sender().Recv({.request_id = request, .timeout = kPatient}); });

    (at_sender ? sender() : receiver()).Cancel(request);
    EXPECT_TRUE(Raises<Cancelled>([&] { waiter.get(); }, {request}));
    EXPECT_TRUE(Raises<Cancelled>([&] { senders_waiter.get(); }, {request}));
    EXPECT_TRUE(Raises<Cancelled>([&] { Send(1, 5, {.request_id = request}); }, {request}));
    EXPECT_TRUE(Raises<Cancelled>([&] { sender().Put({}, {.request_id = request}); }));
    EXPECT_TRUE(Raises<Expired>([&] { receiver().Get(ticket); }));
    EXPECT_TRUE(Receives(kMiB, 3));
    EXPECT_TRUE(Holds(held, kMiB, 1));
  }
  EXPECT_TRUE(AllSlotsReturn());
  sender().Flush();
}

// The room of a payload that is given up half way is soon reused, and must then stay as it is.
TEST_P(Conformance, NothingWritesToTheRoomOfACancelledMessage) {
  receiver_config.arena_max = receiver_config.arena_segment = 16 * kMiB;
  receiver_config.on_full = OnFull::kWait;
  for (std::uint64_t round = 0; round < 4; ++round) {
    const std::string request = std::to_string(round);
    Send(16 * kMiB, 1, {.request_id = request});
    std::this_thread::sleep_for(round * 1ms);
    receiver().Cancel(request);
    const Buffer next = receiver().Empty({16 * kMiB}, kUInt8);
    const std::span bytes(static_cast<char*>(next.data()), 16 * kMiB);
    std::ranges::fill(bytes, 7);
    Send(kKiB, 2).Wait();
    EXPECT_TRUE(Receives(kKiB, 2));
    std::this_thread::sleep_for(20ms);
    const std::vector<char> expected(bytes.size(), 7);
    EXPECT_TRUE(std::ranges::equal(bytes, expected));
  }
}

TEST_P(Conformance, DropsALateArrivalOfACancelledRequest) {
  receiver().Cancel("r");
  for (const std::uint64_t size : {kKiB, 4 * kMiB}) {
    EXPECT_TRUE(Raises<Cancelled>([&] { Send(size, 1, {.request_id = "r"}).Wait(); }, {"'r'"}));
  }
  EXPECT_FALSE(receiver().TryRecv());
  EXPECT_EQ(receiver().stats().at("cancelled_total"), 2);
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, CancelsASendThatWaitsForCredit) {
  receiver_config.inbox_max = kMiB;
  Send(kMiB, 1);
  const Delivery waiting = Send(kMiB, 2, {.request_id = "r", .blocking = false});
  sender().Cancel("r");
  EXPECT_TRUE(Raises<Cancelled>([&] { waiting.Wait(); }));
  EXPECT_TRUE(Receives(kMiB, 1));
  Send(kMiB, 3);
  EXPECT_TRUE(Receives(kMiB, 3));
}

TEST_P(Conformance, ForwardsACancelAlongAChain) {
  Endpoint last = NewReceiver("last");
  Send(kMiB, 1, {.request_id = "r"});
  receiver().Send(last.address(), {Recv()["x"].Ref()}, {.request_id = "r"}).Wait();
  sender().Cancel("r");
  EXPECT_TRUE(Reaches(last, "cancelled_total", 1));
  EXPECT_FALSE(last.TryRecv());
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, ForgetsACancelAfterTheTtl) {
  sender_config.ttl = receiver_config.ttl = 100ms;
  Send(kKiB, 1, {.request_id = "r", .ttl = kPatient}).Wait();
  sender().Cancel("r");
  EXPECT_TRUE(Reaches(receiver(), "inbox_messages", 0));
  EXPECT_TRUE(Reaches(sender(), "tracked_requests", 0));
  EXPECT_TRUE(Reaches(receiver(), "tracked_requests", 0));
  Send(kKiB, 2, {.request_id = "r", .ttl = kPatient});
  EXPECT_TRUE(Receives(kKiB, 2, {.request_id = "r"}));
}

TEST_P(Conformance, DiscardsOnlyWhatIsWaitingHere) {
  Send(kMiB, 1, {.request_id = "r"});
  Send(kMiB, 2, {.request_id = "kept"});
  Send(kKiB, 3, {.request_id = "r"}).Wait();
  EXPECT_EQ(receiver().Discard("r"), 2);
  Send(kMiB, 4, {.request_id = "r"});
  EXPECT_TRUE(Receives(kMiB, 2, {.request_id = "kept"}));
  EXPECT_TRUE(Receives(kMiB, 4, {.request_id = "r"}));
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, ReleasesAnUnreadInboxAtCloseThoughAViewLives) {
  Send(kMiB, 1);
  const Message held = Recv();
  for (int i = 0; i < 2000; ++i) Send(17 * kKiB, i);
  sender().Flush();
  receiver().Close();
  EXPECT_TRUE(Reaches(sender(), "arena_live_slots", copies() ? 0 : 1));
}

TEST_P(Conformance, TellsAFilteredReceiveThatItsPeerHasClosed) {
  Send(kMiB, 1);
  Send(kMiB, 2);
  const Peer peer = Recv().sender();
  sender().Close();
  EXPECT_TRUE(Receives(kMiB, 2, {.sender = peer}));
  EXPECT_TRUE(Raises<PeerLost>([&] { Recv({.sender = peer}); }, {"'sender'", "closed"}));
  EXPECT_TRUE(Raises<PeerLost>([&] { receiver().Send(peer, {}); }, {"'sender'"}));

  // By name the loss is reported once, and then the name can be waited for again.
  EXPECT_TRUE(Raises<PeerLost>([&] { Recv({.sender = "sender"}); }));
  EXPECT_FALSE(receiver().TryRecv({.sender = "sender"}));
  Endpoint("sender", sender_config).Send(receiver().address(), {Source(kMiB, 3)});
  EXPECT_TRUE(Receives(kMiB, 3, {.sender = "sender"}));
}

}  // namespace
}  // namespace tensorferry::testing
