// The channel `rdma`, between real processes. TEST_RDMA_PROVIDER names libfabric's provider.

#include <csignal>
#include <thread>

#include "faults/fixture.h"
#include "faults/proxy.h"
#include "io/kernel_files.h"
#include "support/rdma.h"

namespace tensorferry::testing {
namespace {

constexpr std::uint64_t kLarge = 16 * kMiB;

class Rdma : public Faults {
 protected:
  // A new network namespace would have no devices.
  Rdma() : Faults(RdmaProvider() == "tcp") {
    Use(Path::kInline);
    for (Config* config : {&sending, &receiving}) {
      UseRdma(*config);
      config->arena_max = 4 * kLarge;
    }
    SetPeerTimeout(kLongPeerTimeout);
  }

  // Leaves a connection made, and a segment on each side that the next large message will use.
  static void WarmUp(Worker& owner, Worker& reader, const Text& to) {
    owner.Deliver(to, {.size = kLarge, .first = 100});
    ASSERT_EQ(reader.Receive({.size = kLarge, .first = 100}), Path::kRdma);
    ASSERT_TRUE(Drains(owner));
    ASSERT_TRUE(Drains(reader));
  }

  // The reader has a message's descriptor, and is reading from an owner that is stopped.
  static void StopOwnerInMidRead(Worker& owner, Worker& reader) {
    WarmUp(owner, reader, reader.address());
    reader.Stop();
    owner.Send(reader.address(), {.size = kLarge, .first = 1, .request = "r"});
    std::this_thread::sleep_for(200ms);  // For the descriptor to leave.
    owner.Stop();
    reader.Continue();
    ASSERT_TRUE(reader.Reaches("arena_live_slots", 1));
  }

  // Has the worker take the slot that has just come free, and fill it.
  static void ReuseTheSlot(Worker& worker) {
    ASSERT_TRUE(Drains(worker));
    worker.Run([](Self& self) { self->Put({PatternTensor(kLarge, 666)}, {.key = "reused"}); });
  }

  static void ExpectTheSlotUntouched(Worker& worker) {
    worker.Run([](Self& self) {
      EXPECT_TRUE(HasPattern(self->Get(self->name(), "reused")["x"].bytes(), kLarge, 666));
    });
  }

  static void ExpectAGap(Worker& reader) {
    reader.Run([](Self& self) { EXPECT_THROW(self->Recv({.timeout = 60s}), PeerLost); });
  }
};

TEST_F(Rdma, AReadOfASlotThatItsOwnerHasReusedIsNeverDelivered) {
  sending.peer_timeout = kShortPeerTimeout;
  Worker reader("reader", receiving);
  Proxy proxy(reader.address());
  Worker owner("owner", sending);
  WarmUp(owner, reader, proxy.address());

  // The descriptor gets through, and then nothing more, so the reader cannot know of the reuse.
  reader.Stop();
  owner.Send(proxy.address(), {.size = kLarge, .first = 1});
  std::this_thread::sleep_for(200ms);
  proxy.StallAt(0);
  ReuseTheSlot(owner);
  reader.Continue();
  ASSERT_TRUE(Eventually(
      [&] { return reader.Stat("channel_received_bytes_total", "rdma") == 2 * kLarge; }));
  reader.Run([](Self& self) { ASSERT_FALSE(self->TryRecv({.timeout = 200ms})); });
  if (HasFailure()) return;
  proxy.Resume();
  ExpectAGap(reader);
}

TEST_F(Rdma, AnOwnerThatIsKilledInMidReadLeavesAGap) {
  SetPeerTimeout(3s);
  Worker reader("reader", receiving);
  Worker owner("owner", sending);
  StopOwnerInMidRead(owner, reader);
  owner.Kill();
  ExpectAGap(reader);
  EXPECT_TRUE(Drains(reader));
  Worker successor("owner", sending);
  WarmUp(successor, reader, reader.address());
}

TEST_F(Rdma, AnOwnerThatIsStoppedPastPeerTimeoutWritesNoTargetLater) {
  SetPeerTimeout(3s);
  Worker reader("reader", receiving);
  Worker owner("owner", sending);
  StopOwnerInMidRead(owner, reader);
  ExpectAGap(reader);
  ReuseTheSlot(reader);
  owner.Continue();
  EXPECT_TRUE(Drains(owner));
  // Both come to use RDMA again.
  EXPECT_TRUE(Eventually([&] {
    return owner.Run([to = reader.address()](Self& self) {
      try {
        self.Send(to.str(), {}).Wait();
        return true;
      } catch (const PeerLost&) {
        return false;
      }
    }) && reader.Receive() == Path::kRdma;
  }));
  ExpectTheSlotUntouched(reader);
}

TEST_F(Rdma, ACancelFreesTheTargetOfAReadThatHangsAndNothingWritesItLater) {
  Worker reader("reader", receiving);
  Worker owner("owner", sending);
  StopOwnerInMidRead(owner, reader);
  reader.Run([](Self& self) { self->Cancel("r"); });
  ReuseTheSlot(reader);
  owner.Continue();
  owner.Run([to = reader.address()](Self& self) {
    self.Send(to.str(), {.size = kLarge, .first = 2}).Wait();
  });
  EXPECT_EQ(reader.Receive({.size = kLarge, .first = 2}), Path::kRdma);
  ExpectTheSlotUntouched(reader);
}

TEST_F(Rdma, GetsThatTimeOutInTheMiddleOfAPieceHarmNeitherSide) {
  sending.listen = kAnyPort;
  Worker reader("reader", receiving);
  Worker owner("owner", sending);
  WarmUp(owner, reader, reader.address());
  owner.Run([](Self& self) {
    self->Put({PatternTensor(kLarge, 1)}, {.key = "k", .readers = std::nullopt});
  });
  reader.Start([from = owner.address()](Self& self) {
    while (!self.finishing) {
      try {
        const Message message = self->Get(from.str(), "k", {.timeout = 200ms});
        ASSERT_TRUE(HasPattern(message["x"].bytes(), kLarge, 1));
        ++self.progress;
      } catch (const Timeout&) {
        ++self.progress;
      }
    }
  });
  for (int round = 0; round < 8; ++round) {
    std::this_thread::sleep_for(50ms + round * 3ms);
    owner.Stop();
    std::this_thread::sleep_for(450ms);
    owner.Continue();
  }
  EXPECT_GE(reader.Finish(), 2);
  EXPECT_TRUE(Drains(reader));
}

TEST_F(Rdma, AnOwnerThatCancelsAndReusesItsSlotsNeverGivesWrongBytes) {
  Worker reader("reader", receiving);
  Worker owner("owner", sending);
  reader.Start([](Self& self) {
    while (!self.finishing) {
      const auto message = self->TryRecv({.timeout = 10ms});
      if (!message) continue;
      ASSERT_TRUE(Intact(*message));
      ++self.progress;
    }
  });
  owner.Run([to = reader.address()](Self& self) {
    for (std::uint64_t seed = 0; seed < 30; ++seed) {
      const Delivery delivery =
          self.Send(to.str(), {.size = kLarge / 2, .first = seed, .request = std::to_string(seed)});
      if (seed % 3 == 0) {
        delivery.Wait();
        continue;
      }
      std::this_thread::sleep_for(seed * 100us);
      self->Cancel(std::to_string(seed));
      self->Drop(self->Put({PatternTensor(kLarge / 2, 666)}));
    }
  });
  EXPECT_TRUE(reader.Reaches("inbox_messages", 0));
  EXPECT_GE(reader.Finish(), 10);
  EXPECT_GE(reader.Stat("channel_received_bytes_total", "rdma"), 10 * kLarge / 2);
  EXPECT_TRUE(Drains(owner));
  EXPECT_TRUE(Drains(reader));
}

TEST_F(Rdma, WhatIsNotRegisteredOnEitherSideGoesByTcp) {
  Config unpinned = receiving;
  unpinned.pin_max = 0;
  Worker reader("reader", receiving);
  Worker unpinned_reader("unpinned", unpinned);
  Worker owner("owner", sending);
  sending.pin_max = 0;
  Worker unpinned_owner("unpinned", sending);
  owner.Deliver(unpinned_reader.address());
  unpinned_owner.Deliver(reader.address());
  for (Worker* worker : {&reader, &unpinned_reader}) {
    EXPECT_EQ(worker->Receive(), Path::kInline);
    EXPECT_EQ(worker->Stat("path_fallbacks_total", "rdma_unregistered"), 1);
    EXPECT_EQ(worker->Stat("channel_received_bytes_total", "tcp"), kMiB);
  }
}

TEST_F(Rdma, ADeviceThatIsNotThereLeavesTcpAndAReason) {
  receiving.rdma_devices = {"absent"};
  Worker reader("reader", receiving);
  Worker owner("owner", sending);
  owner.Deliver(reader.address());
  EXPECT_EQ(reader.Receive(), Path::kInline);
  EXPECT_EQ(reader.Logged({"names rdma", "no device 'absent'"}), 1);
  EXPECT_EQ(owner.Stat("path_fallbacks_total", "rdma_unavailable"), 1);
}

TEST_F(Rdma, APeerThatLeavesItOffLoadsNoLibfabric) {
  std::erase(receiving.paths, Path::kRdma);
  Worker reader("reader", receiving);
  Worker owner("owner", sending);
  owner.Deliver(reader.address());
  EXPECT_EQ(reader.Receive(), Path::kInline);
  EXPECT_EQ(io::ReadText("/proc/" + std::to_string(reader.pid()) + "/maps").find("libfabric"),
            std::string::npos);
}

TEST_F(Rdma, LoadingLibfabricTakesNoSignalHandler) {
  Worker owner("owner", sending, {.prepare = [] { std::signal(SIGINT, SIG_IGN); }});
  owner.Run([](Self&) { EXPECT_EQ(std::signal(SIGINT, SIG_DFL), SIG_IGN); });
}

}  // namespace
}  // namespace tensorferry::testing
