// Gets that the tcp channel reads straight into the caller's memory.

#include <algorithm>
#include <thread>
#include <vector>

#include "faults/tcp_fixture.h"

namespace tensorferry::testing {
namespace {

constexpr std::uint64_t kWeightBytes = 12 * kMiB + 3;

// The targets for the tensors "a" and "b", in the reader's process.
struct Weights {
  void Get(Self& self, Duration timeout = 60s) {
    const auto into = [](const char* name, std::vector<std::byte>& bytes) {
      return TensorOut{name, bytes.data(), kUInt8, {kWeightBytes}};
    };
    self->Get(self->peers().at(0).peer, "k",
              {.timeout = timeout, .into = {into("a", a), into("b", b)}});
  }
  bool AreRight() const { return HasPattern(a, kWeightBytes, 1) && HasPattern(b, kWeightBytes, 2); }
  bool operator==(const Weights&) const = default;

  std::vector<std::byte> a = std::vector<std::byte>(kWeightBytes);
  std::vector<std::byte> b = std::vector<std::byte>(kWeightBytes);
};

void GetWeights(Self& self) {
  Weights weights;
  weights.Get(self);
  EXPECT_TRUE(weights.AreRight());
}

class TcpGet : public Tcp {
 protected:
  // The reader has no room for the weights.
  TcpGet() {
    receiving.arena_max = 8 * kMiB;
    receiving.on_full = OnFull::kWait;
  }

  void Publish() {
    sender->Deliver(to, {.size = 8});
    receiver->Receive({.size = 8});
    sender->Run([](Self& self) {
      self->Put({PatternTensor(kWeightBytes, 1, "a"), PatternTensor(kWeightBytes, 2, "b")},
                {.key = "k", .readers = std::nullopt});
    });
  }
};
INSTANTIATE_TEST_SUITE_P(, TcpGet, ::testing::Bool(),
                         [](const auto& run) { return run.param ? "keys" : "plain"; });

TEST_P(TcpGet, ResumesOverConnectionsThatKeepBreaking) {
  Start();
  Publish();
  payloads->CutAt(1500 * kKiB + 1);
  receiver->Run([](Self& self) { GetWeights(self); });
  EXPECT_GE(payloads->faults(), 10);
  EXPECT_EQ(receiver->Stat("channel_received_bytes_total", "chunked"), 0);
}

TEST_P(TcpGet, ChunksFillTheSameTargetsIfThereIsNoLink) {
  StartBlocked();
  Publish();
  receiver->Run([](Self& self) { GetWeights(self); });
  EXPECT_GE(receiver->Stat("channel_received_bytes_total", "chunked"), 2 * kWeightBytes);
}

TEST_P(TcpGet, ATargetIsNotWrittenAfterItsGetHasTimedOut) {
  SetPeerTimeout(kLongPeerTimeout);
  Start();
  Publish();
  payloads->StallAt(3 * kMiB + kMiB / 2);
  receiver->Start([](Self& self) {
    Weights late;
    while (late == Weights()) EXPECT_TRUE(Raises<Timeout>([&] { late.Get(self, 300ms); }));
    const Weights at_timeout = late;
    for (; !self.finishing; ++self.progress) std::this_thread::sleep_for(1ms);
    GetWeights(self);
    EXPECT_TRUE(late == at_timeout);
  });
  ASSERT_TRUE(receiver->Progresses());
  payloads->Resume();
  receiver->Finish();
}

TEST_P(TcpGet, AnOwnerThatIsKilledHalfWayFailsIt) {
  SetPeerTimeout(kShortPeerTimeout);
  Start();
  Publish();
  payloads->StallAt(3 * kMiB);
  receiver->Start([](Self& self) { EXPECT_TRUE(Raises<PeerLost>([&] { Weights().Get(self); })); });
  ASSERT_TRUE(Eventually([&] { return payloads->faults() > 0; }));
  sender->Kill();
  receiver->Finish();
  EXPECT_TRUE(Drains(*receiver));
}

TEST_P(TcpGet, NeedsNoRoomInAFullArena) {
  Start();
  Publish();
  receiver->Run([](Self& self) {
    const Buffer all = self->Empty({8 * kMiB}, kUInt8);
    GetWeights(self);
  });
}

TEST_P(TcpGet, ClosingTheEndpointEndsItEvenInACallback) {
  SetPeerTimeout(kLongPeerTimeout);
  Start();
  Publish();
  payloads->StallAt(3 * kMiB);
  sender->Stop();  // Or the delivery might be done, and its callback run on the spot.
  receiver->Run([](Self& self) {
    self->Send(self->peers().at(0).peer, {}).OnDone([&](const std::optional<Error>&) {
      EXPECT_TRUE(Raises<Closed>([&] { Weights().Get(self); }));
      ++self.progress;
    });
  });
  sender->Continue();
  ASSERT_TRUE(Eventually([&] { return payloads->faults() > 0; }));
  receiver->Run([](Self& self) {
    self->Close();
    EXPECT_EQ(self.progress, 1);
  });
}

}  // namespace
}  // namespace tensorferry::testing
