// Connections that break, stall or corrupt, and links that go down.

#include "faults/fixture.h"
#include "faults/proxy.h"

namespace tensorferry::testing {
namespace {

class Proxied : public Faults {
 protected:
  Proxied() {
    Use(Path::kInline);
    sending.channels = {"chunked"};
  }
};

TEST_F(Proxied, ChunksResumeOverConnectionsThatKeepBreaking) {
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  Proxy proxy(receiver.address());
  proxy.CutAt(3500 * kKiB);
  const Batch batch{.size = 10 * kMiB, .count = 3};
  sender.Deliver(proxy.address(), batch);
  receiver.Receive(batch);
  EXPECT_GE(proxy.faults(), 8);
  EXPECT_TRUE(Drains(sender));
  ExpectToWork(sender, receiver);
}

TEST_F(Proxied, DescriptorsResumeWithNoGapAndNoRepeat) {
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  Proxy proxy(receiver.address());
  proxy.CutAt(300 * kKiB);
  const Batch batch{.size = 4 * kKiB, .count = 1000};
  sender.Deliver(proxy.address(), batch);
  receiver.Receive(batch);
  EXPECT_GE(proxy.faults(), 10);
  ExpectToWork(sender, receiver);
}

TEST_F(Proxied, AFlippedByteIsCorruptInItsPlaceWhenChecksumsAreOn) {
  receiving.checksum = true;
  for (const std::uint64_t size : {16 * kKiB, kMiB}) {
    Worker sender("sender", sending);
    Worker receiver("receiver", receiving);
    Proxy proxy(receiver.address());
    proxy.FlipAt(size / 2);
    sender.Deliver(proxy.address(), {.size = size, .request = "hit"});
    sender.Deliver(proxy.address(), {.size = size, .first = 1});
    EXPECT_TRUE(Raises<Corrupt>([&] { receiver.Receive(); }, {"'hit'", "'sender'", "checksum"}));
    receiver.Receive({.size = size, .first = 1});
    EXPECT_EQ(receiver.Stat("errors_total", "corrupt"), 1);
    EXPECT_TRUE(Drains(receiver));
  }
}

TEST_F(Proxied, ABulkConnectionThatHangsAloneIsReplaced) {
  SetPeerTimeout(kShortPeerTimeout);
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  Proxy proxy(receiver.address());
  proxy.StallAt(5 * kMiB);  // Pings go on, over the other connection.
  const Batch batch{.size = 8 * kMiB};
  sender.Deliver(proxy.address(), batch);
  receiver.Receive(batch);
  EXPECT_GE(proxy.faults(), 1);
  EXPECT_TRUE(Drains(sender));
}

TEST_F(Proxied, ASenderKilledHalfWayLeavesAGapAndNoSlot) {
  SetPeerTimeout(kShortPeerTimeout);
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  Proxy proxy(receiver.address());
  proxy.StallAt(3 * kMiB);
  sender.Send(proxy.address(), {.size = 24 * kMiB});
  ASSERT_TRUE(Eventually([&] { return proxy.faults() > 0; }));
  sender.Kill();
  proxy.Resume();
  EXPECT_EQ(receiver.ReceiveOrMiss({}), 1U);
  EXPECT_TRUE(Drains(receiver));
}

// A sender and a receiver in two network namespaces, joined by a veth pair.
class Link : public Faults {
 protected:
  void SetUp() override { REQUIRE_PRIVILEGE(CanIsolate(), "make network namespaces"); }

  void Join(Duration peer_timeout, const std::string& route_options = "") {
    near.emplace().Run("ip link add name near type veth peer name far netns " +
                       far.emplace().path() +
                       "; ip address add 192.0.2.1/24 dev near; ip link set near up");
    far->Run("ip address add 192.0.2.2/24 dev far; ip link set far up");
    far->Run("ip route replace 192.0.2.0/24 dev far " + route_options);
    Use(Path::kInline);
    SetPeerTimeout(peer_timeout);
    receiving.listen = "tcp://192.0.2.2:0";
    receiving.insecure = true;
    sender.emplace("sender", sending, Worker::Place{.prepare = [&] { near->Enter(); }});
    receiver.emplace("receiver", receiving, Worker::Place{.prepare = [&] { far->Enter(); }});
    ExpectToWork(*sender, *receiver);
  }

  // Returns once the first message of `transfer` is through, and every packet is being dropped.
  void CutMidTransfer() {
    sender->Deliver(receiver->address(), {.size = transfer.size});
    far->Run(
        "nft 'add table ip cut; add chain ip cut in { type filter hook input priority 0; };"
        "add rule ip cut in quota over 2 mbytes counter drop'");
    sender->Send(receiver->address(),
                 {.size = transfer.size, .first = 1, .count = transfer.count - 1});
    far->Run("timeout 30 sh -c 'until nft list ruleset | grep -q \"packets [1-9]\"; do :; done'");
  }

  void StopDropping() { far->Run("nft delete table ip cut"); }

  void ExpectToResume() {
    sender->Flush();
    receiver->Receive(transfer);
    ExpectToWork(*sender, *receiver);
    EXPECT_TRUE(Drains(*sender));
    for (Worker* each : {&*sender, &*receiver}) EXPECT_EQ(each->Logged({"has lost"}), 0);
  }

  const Batch transfer{.size = 4 * kMiB, .count = 6};
  std::optional<Network> near;
  std::optional<Network> far;
  std::optional<Worker> sender;
  std::optional<Worker> receiver;
};

TEST_F(Link, ATransferResumesAfterPacketsAreDroppedForAWhile) {
  Join(30s);
  CutMidTransfer();
  EXPECT_TRUE(Raises<Timeout>([&] { sender->Flush(300ms); }, {"waiting for 'receiver'"}));
  StopDropping();
  ExpectToResume();
}

TEST_F(Link, ATransferResumesOnNewConnectionsAfterTheLinkWasDown) {
  Join(8s);
  CutMidTransfer();
  near->Run("ip link set near down");
  StopDropping();
  // Three pings are missed in that time, after which the sender dials afresh.
  EXPECT_TRUE(Raises<Timeout>([&] { sender->Flush(3200ms); }));
  near->Run("ip link set near up");
  ExpectToResume();
}

TEST_F(Link, ASlowLinkCarriesEachByteOnce) {
  // The queue drops nothing, and the small window keeps it short. Otherwise TCP's own retries, or
  // the wait of a ping, could outlast this short timeout.
  Join(kShortPeerTimeout, "window 65535");
  near->Run("tc qdisc add dev near root tbf rate 12mbit burst 32kb limit 8mb");
  const Batch batch{.size = 6 * kMiB};
  sender->Deliver(receiver->address(), batch);
  receiver->Receive(batch);
  // Headers add a twentieth.
  near->Run("test $(tc -s qdisc show dev near | awk '/Sent/ {print $2}') -lt " +
            std::to_string(batch.size + batch.size / 8));
}

TEST_F(Link, APartitionPastPeerTimeoutIsPeerLostAndLeavesGapsInPlace) {
  Join(kShortPeerTimeout);
  CutMidTransfer();
  // The receiver never hears of these.
  const Batch unheard{.size = 100, .first = transfer.count, .count = 2};
  sender->Send(receiver->address(), unheard);
  EXPECT_TRUE(Raises<PeerLost>([&] { sender->Flush(); }, {"'receiver'", "peer_timeout"}));
  EXPECT_TRUE(receiver->Reaches("peer_up", 0));
  EXPECT_TRUE(Drains(*sender));

  StopDropping();
  sender->Deliver(receiver->address(), {.first = 100});
  EXPECT_EQ(receiver->ReceiveOrMiss(transfer), transfer.count - 1);
  EXPECT_EQ(receiver->ReceiveOrMiss(unheard), 2U);
  receiver->Receive({.first = 100});
  ExpectToWork(*sender, *receiver);
  EXPECT_TRUE(Drains(*receiver));
}

}  // namespace
}  // namespace tensorferry::testing
