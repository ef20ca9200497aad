// The tcp channel, plain and with keys, over connections that break, stall or cannot be made.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "base/interrupt.h"
#include "faults/tcp_fixture.h"
#include "transport/sockets.h"

namespace tensorferry::testing {
namespace {

std::string ChannelOf(Worker& worker) {
  return worker.Run([](Self& self) { return Text(self->peers().at(0).channel); }).str();
}

INSTANTIATE_TEST_SUITE_P(, Tcp, ::testing::Bool(),
                         [](const auto& run) { return run.param ? "keys" : "plain"; });

TEST_P(Tcp, ResumesOverConnectionsThatKeepBreaking) {
  Start();
  payloads->CutAt(1500 * kKiB + 1);
  const Batch batch{.size = 10 * kMiB + 3, .count = 3};
  sender->Deliver(to, batch);
  receiver->Receive(batch);
  EXPECT_GE(payloads->faults(), 10);
  ExpectNoChunks();
}

TEST_P(Tcp, TheNetworkSeesThePayloadOnlyWithoutKeys) {
  Start();
  const Batch batch{.size = 3 * kMiB};
  std::array<char, 16> start{};
  std::memcpy(start.data(), PatternTensor(batch.size, batch.first).data, start.size());
  payloads->LookFor(start);
  sender->Deliver(to, batch);
  receiver->Receive(batch);
  EXPECT_GT(payloads->relayed(), batch.size);
  EXPECT_EQ(payloads->seen(), !has_keys());
  EXPECT_EQ(ChannelOf(*sender), "tcp");
}

TEST_P(Tcp, AFlippedByteIsSentAgainOrIsCorrupt) {
  receiving.checksum = !has_keys();
  Start();
  payloads->FlipAt(kMiB / 2);
  sender->Deliver(to);
  if (has_keys()) {
    receiver->Receive();
  } else {
    EXPECT_TRUE(Raises<Corrupt>([&] { receiver->Receive(); }, {"checksum"}));
  }
  EXPECT_EQ(payloads->faults(), 1);
  ExpectNoChunks();
}

TEST_P(Tcp, AConnectionThatHangsAloneIsReplaced) {
  SetPeerTimeout(kShortPeerTimeout);
  Start();
  payloads->StallAt(3 * kMiB);
  const Batch batch{.size = 8 * kMiB};
  sender->Deliver(to, batch);
  receiver->Receive(batch);
  EXPECT_GE(payloads->faults(), 1);
  ExpectNoChunks();
}

TEST_P(Tcp, ADipCostsNoByteTwice) {
  Start();
  payloads->StallAt(3 * kMiB);
  const Batch batch{.size = 16 * kMiB};
  sender->Send(to, batch);
  EXPECT_TRUE(Raises<Timeout>([&] { sender->Flush(6s); }));
  payloads->Resume();
  receiver->Receive(batch);
  EXPECT_LT(payloads->relayed(), batch.size + 64 * kKiB);
  ExpectNoChunks();
}

TEST_P(Tcp, OtherRequestsPassAMessageThatIsLandingAndItsOwnDoesNot) {
  SetPeerTimeout(kLongPeerTimeout);
  Start();
  payloads->StallAt(3 * kMiB);
  const Batch large{.size = 24 * kMiB, .request = "a"};
  const Batch behind{.size = 128, .first = 1, .request = "a"};
  sender->Send(to, large);
  sender->Send(to, behind);
  const Batch tokens{.size = 8, .count = 1000, .request = "b"};
  sender->Run([tokens, address = to](Self& self) { self.Send(address.str(), tokens).Wait(); });
  receiver->Receive(tokens);
  EXPECT_TRUE(Raises<Timeout>([&] { sender->Flush(0s); }, {"2 sends"}));
  payloads->Resume();
  receiver->Receive(large);
  receiver->Receive(behind);
  sender->Flush();
}

TEST_P(Tcp, AnOvertakenMessageThatNeverLandsFailsItsSend) {
  SetPeerTimeout(kShortPeerTimeout);
  Start();
  payloads->StallAt(3 * kMiB);
  sender->Send(to, {.size = 24 * kMiB, .request = "a"});
  sender->Send(to, {.size = 128, .request = "b"});
  receiver->Receive({.size = 128, .request = "b"});
  receiver->Kill();
  EXPECT_TRUE(Raises<PeerLost>([&] { sender->Flush(); }, {"request 'a'"}));
  EXPECT_TRUE(Drains(*sender));
}

// Sends a tensor whose second half cannot be read until the step is told to finish.
void SendWithAPause(Self& self, const Text& to, const Batch& batch) {
  static Self* paused;
  static std::span<std::byte> locked;
  const TensorRef tensor = PatternTensor(batch.size, batch.first);
  auto* const middle = static_cast<std::byte*>(const_cast<void*>(tensor.data)) + batch.size / 2;
  paused = &self;
  locked = {middle - reinterpret_cast<std::uintptr_t>(middle) % (64 * kKiB), 64 * kKiB};
  std::signal(SIGSEGV, [](int) {
    ++paused->progress;
    while (!paused->finishing) ::poll(nullptr, 0, 1);
    ::mprotect(locked.data(), locked.size(), PROT_READ | PROT_WRITE);
  });
  ::mprotect(locked.data(), locked.size(), PROT_NONE);
  self->Send(to.str(), {tensor},
             {.request_id = batch.request.str(), .key = std::to_string(batch.first)});
}

TEST_P(Tcp, APayloadTravelsWhileItIsStagedAndIsNoMessageUntilThen) {
  Start();
  const Batch batch{.size = 32 * kMiB};
  sender->Start([batch, address = to](Self& self) { SendWithAPause(self, address, batch); });
  ASSERT_TRUE(Eventually([&] { return payloads->relayed() > 12 * kMiB; }));
  EXPECT_EQ(receiver->Stat("inbox_messages"), 0);
  sender->Finish();
  receiver->Receive(batch);
  EXPECT_LT(payloads->relayed(), batch.size + 256 * kKiB);
  ExpectNoChunks();
}

TEST_P(Tcp, ASendThatRaisesHalfWayLeavesNeitherAMessageNorAGap) {
  Start();
  sender->Start([address = to](Self& self) {
    const base::Interrupt interrupt([&] { return self.finishing.load(); });
    EXPECT_TRUE(Raises<Timeout>([&] { SendWithAPause(self, address, {.size = 32 * kMiB}); }));
  });
  ASSERT_TRUE(Eventually([&] { return payloads->relayed() > 12 * kMiB; }));
  sender->Finish();
  EXPECT_TRUE(Drains(*receiver));
  sender->Deliver(to, {.first = 1});
  receiver->Receive({.first = 1});
  EXPECT_EQ(receiver->Stat("path_fallbacks_total", "tcp_failed"), 0);
  ExpectNoChunks();
}

TEST_P(Tcp, APayloadThatLeftEarlyGivesItsRoomToAMessageThatWasCommittedFirst) {
  receiving.arena_max = 40 * kMiB;
  receiving.on_full = OnFull::kWait;
  Start();
  const Batch early{.size = 32 * kMiB};
  sender->Start([early, address = to](Self& self) { SendWithAPause(self, address, early); });
  ASSERT_TRUE(Eventually([&] { return payloads->relayed() > 12 * kMiB; }));
  const Batch first{.size = 30 * kMiB, .first = 1};
  sender->Send(to, first);
  sender->Finish();
  receiver->Receive(first);
  receiver->Receive(early);
}

TEST_P(Tcp, ACancelFreesTheRoomOfAMessageThatHangsAndTheNextStillComes) {
  SetPeerTimeout(kLongPeerTimeout);
  Start();
  payloads->StallAt(3 * kMiB);
  sender->Send(to, {.size = 24 * kMiB, .request = "r"});
  sender->Send(to, {.first = 1});
  ASSERT_TRUE(Eventually([&] { return payloads->faults() > 0; }));
  receiver->Run([](Self& self) { self->Cancel("r"); });
  receiver->Receive({.first = 1});
  EXPECT_TRUE(Drains(*receiver));
  ExpectNoChunks();
}

TEST_P(Tcp, ASenderGetsTheSlotOfACancelledMessageBackFromALinkThatStillHangs) {
  SetPeerTimeout(kShortPeerTimeout);
  Start();
  payloads->StallAt(kKiB);
  sender->Send(to, {.size = 24 * kMiB, .request = "r"});
  ASSERT_TRUE(Eventually([&] { return payloads->faults() > 0; }));
  receiver->Run([](Self& self) { self->Cancel("r"); });
  EXPECT_TRUE(Drains(*receiver));
  EXPECT_TRUE(Drains(*sender));
}

TEST_P(Tcp, ChunksServeWhenLinksOpenButBringNothing) {
  SetPeerTimeout(kShortPeerTimeout);
  Start();
  payloads->StallAt(has_keys() ? 2 * kKiB : 32);
  const Batch batch{.size = 8 * kMiB};
  sender->Deliver(to, batch);
  receiver->Receive(batch);
  EXPECT_EQ(receiver->Logged({"slower chunks", "no answer"}), 1);
  EXPECT_TRUE(Drains(*sender));
}

TEST_P(Tcp, AnEndThatIsKilledHalfWayLeavesNoSlotOrThread) {
  SetPeerTimeout(kShortPeerTimeout);
  for (const bool kill_sender : {true, false}) {
    Start();
    payloads->StallAt(3 * kMiB);
    sender->Send(to, {.size = 24 * kMiB});
    ASSERT_TRUE(Eventually([&] { return payloads->faults() > 0; }));
    Worker& survivor = kill_sender ? *receiver : *sender;
    const auto streams = [&] {
      int count = 0;
      for (const auto& task : std::filesystem::directory_iterator(
               "/proc/" + std::to_string(survivor.pid()) + "/task")) {
        std::string name;
        std::ifstream(task.path() / "comm") >> name;
        count += name == "tf-tcp" ? 1 : 0;
      }
      return count;
    };
    EXPECT_TRUE(Eventually([&] { return streams() == 2; }));
    (kill_sender ? sender : receiver)->Kill();
    if (kill_sender) {
      EXPECT_EQ(receiver->ReceiveOrMiss({}), 1U);
    } else {
      EXPECT_TRUE(Raises<PeerLost>([&] { sender->Flush(); }));
    }
    EXPECT_TRUE(Drains(survivor));
    EXPECT_TRUE(Eventually([&] { return streams() == 0; }));
  }
}

TEST_P(Tcp, AReaderThatDoesNotListenDialsForItsPayloads) {
  Start();
  sender->Deliver(to, {.size = 100});
  const Batch batch{.size = 9 * kMiB, .count = 2};
  receiver->Run([=](Self& self) { self.Send(self->Recv().sender(), batch).Wait(); });
  sender->Receive(batch);
  EXPECT_GT(payloads->relayed(), 0U);
  EXPECT_EQ(sender->Logged({"slower chunks"}), 0);
}

TEST_P(Tcp, ChunksServeWhileThePortIsBlockedAndBothEndsSaySoOnce) {
  StartBlocked();
  const Batch batch{.size = 2 * kMiB, .count = 3};
  for (int round = 0; round < 2; ++round) {
    sender->Deliver(to, batch);
    receiver->Receive(batch);
  }
  EXPECT_GE(receiver->Stat("path_fallbacks_total", "tcp_blocked"), 3);
  for (Worker* each : {&*sender, &*receiver}) {
    EXPECT_EQ(ChannelOf(*each), "chunked");
    EXPECT_EQ(each->Logged({"slower chunks", "tcp.listen", "127.0.0.2", "ECONNREFUSED"}), 1);
  }

  OpenThePort();
  EXPECT_TRUE(Eventually([&] {
    sender->Deliver(to, {.size = 32 * kKiB});
    receiver->Receive({.size = 32 * kKiB});
    return ChannelOf(*sender) == "tcp" && ChannelOf(*receiver) == "tcp";
  }));
}

TEST_P(Tcp, AnotherServiceAtThatPortIsNotTakenForThePeer) {
  SetPeerTimeout(kShortPeerTimeout);
  StartBlocked();
  payloads.emplace(receiver->address(), PayloadPort(*receiver));
  sender->Deliver(to);
  receiver->Receive();
  EXPECT_EQ(ChannelOf(*receiver), "chunked");
}

TEST_P(Tcp, AStrangerGetsNothingAndHoldsNoDescriptor) {
  Start();
  sender->Deliver(to);
  receiver->Receive();
  const std::size_t descriptors = OpenDescriptors(*receiver);
  const sockaddr_storage place =
      transport::NumericAddress({.host = "127.0.0.1", .port = PayloadPort(*receiver)});
  std::vector<io::Fd> strangers;
  for (std::size_t size = 0; size < 100; ++size) {
    const int fd =
        strangers.emplace_back(io::Fd::Open([] { return ::socket(AF_INET, SOCK_STREAM, 0); }))
            .get();
    ASSERT_EQ(::connect(fd, reinterpret_cast<const sockaddr*>(&place), sizeof place), 0);
    if (size % 2 == 1) continue;  // These say nothing.
    std::string text(size + 2, '\0');
    ASSERT_EQ(::send(fd, text.data(), text.size(), 0), std::ssize(text));
    EXPECT_LE(::recv(fd, text.data(), text.size(), 0), 0);
  }
  EXPECT_LE(OpenDescriptors(*receiver), descriptors + 1);
  sender->Deliver(to);
  receiver->Receive();
  ExpectNoChunks();
}

TEST_F(Faults, TcpListenMayNameAnotherHostButNeedsKeysBeyondLoopback) {
  receiving.tcp_listen = "tcp://127.0.0.3:0";
  const auto start = [&] { const Worker receiver("receiver", receiving); };
  EXPECT_TRUE(Raises<ConfigError>(start, {"tcp.listen", "without listen"}));
  Use(Path::kInline);
  receiving.tcp_listen = "tcp://0.0.0.0:0";
  EXPECT_TRUE(Raises<ConfigError>(start, {"tcp.listen", "curve.key"}));

  receiving.tcp_listen = "tcp://127.0.0.3:0";
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  ExpectToWork(sender, receiver);
  EXPECT_EQ(ChannelOf(receiver), "tcp");
}

}  // namespace
}  // namespace tensorferry::testing
