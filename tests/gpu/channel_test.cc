// The channel `gpu`, between real processes. CUDA starts only in those, so this one can fork.

#include <cstdlib>

#include "faults/worker.h"
#include "gpu/gpu.h"

namespace tensorferry::testing {
namespace {

constexpr std::uint64_t kSize = 4 * kMiB;

// Each worker's own.
const Stream& Model() {
  static const Stream kStream;
  return kStream;
}

class GpuChannel : public ::testing::Test {
 protected:
  GpuChannel() { config.cuda_arena = 16 * kMiB; }

  Worker Start(const std::string& name, const char* variable = nullptr,
               const char* value = "") const {
    return {name, config, {.prepare = [=] {
              if (variable != nullptr)
                ::setenv(variable, value, 1);  // NOLINT(concurrency-mt-unsafe)
              LoadDriver();
            }}};
  }

  static bool IsStandIn() {
    return ExitCodeOfChild([] { return LoadDriver() ? 1 : 0; }) == 1;
  }

  static void Send(Worker& sender, std::uint64_t seed, const Text& to = "receiver") {
    sender.Run(
        [=](Self& self) { self->Send(to.str(), {Model().Pattern(kSize, seed)}).Wait(kPatient); });
  }

  // Expects the pattern on the receiver's GPU, and holds the message.
  static Path Hold(Worker& receiver, std::uint64_t seed) {
    return receiver.Run([=](Self& self) {
      const Message& message = self.held.emplace_back(self->Recv({.timeout = kPatient}));
      const TensorRef target = Model().Pattern(kSize, ~seed);
      message["x"].CopyTo(OutOf(target)).Wait(kPatient);
      EXPECT_TRUE(Model().Holds(target, seed));
      return message.path();
    });
  }

  static void Release(Worker& receiver) {
    receiver.Run([](Self& self) { self.held.clear(); });
  }

  Sandbox node;
  Config config = node.config();
};

TEST_F(GpuChannel, NoByteCrossesToTheHostUnlessTheHostAsks) {
  Worker sender = Start("sender");
  Worker receiver = Start("receiver");
  Send(sender, 1);
  EXPECT_EQ(Hold(receiver, 1), Path::kGpu);
  EXPECT_EQ(sender.Stat("device_bytes_total") + receiver.Stat("device_bytes_total"), 0);
  EXPECT_EQ(sender.Stat("device_arena_used_bytes"), kSize);
  EXPECT_EQ(receiver.Stat("device_arena_mapped_bytes"), 0);
  receiver.Run([](Self& self) { EXPECT_TRUE(HasPattern(self.held[0]["x"].bytes(), kSize, 1)); });
  EXPECT_EQ(receiver.Stat("device_bytes_total"), kSize);
  Release(receiver);
  EXPECT_TRUE(sender.Reaches("device_arena_used_bytes", 0));
}

TEST_F(GpuChannel, AnExporterThatIsKilledInMidCopyLeavesTheRightBytes) {
  Worker sender = Start("sender");
  Worker receiver = Start("receiver");
  Send(sender, 1);
  Send(sender, 2);
  Hold(receiver, 1);
  receiver.Start([](Self& self) {
    const TensorRef target = Model().Pattern(kSize, 0);
    Gate gate(Model());
    const Copy copy = self->Recv({.timeout = kPatient})["x"].CopyTo(OutOf(target));
    self.held.clear();
    ++self.progress;
    EXPECT_TRUE(Eventually([&] { return self.finishing.load(); }));
    gate.Open();
    copy.Wait(kPatient);
    EXPECT_TRUE(Model().Holds(target, 2));
  });
  ASSERT_TRUE(
      Eventually([&] { return receiver.Run([](Self& self) { return self.progress > 0; }); }));
  sender.Kill();
  EXPECT_TRUE(receiver.Reaches("peer_up", 0));
  receiver.Finish();
  receiver.Run([](Self&) {
    EXPECT_TRUE(!LoadDriver() || Eventually([] { return DriverCount("shared bytes") == 0; }));
  });

  Worker successor = Start("sender");
  Send(successor, 3);
  EXPECT_EQ(Hold(receiver, 3), Path::kGpu);
}

TEST_F(GpuChannel, AnExporterThatIsKilledAmidTrafficGivesOnlyWholeMessages) {
  Worker sender = Start("sender");
  Worker receiver = Start("receiver");
  sender.Start([](Self& self) {
    const std::array sources = {Model().Pattern(kSize, 0), Model().Pattern(kSize, 1)};
    for (std::size_t i = 0;; ++i) {
      self->Send("receiver", {sources[i % 2]}, {.key = std::to_string(i % 2)});
      self->Recv();
    }
  });
  receiver.Start([](Self& self) {
    const TensorRef target = Model().Pattern(kSize, 2);
    const auto receive_all = [&] {
      while (true) {
        const Message message = self->Recv({.sender = "sender"});
        self->Send(message.sender(), {}).OnDone([](const auto&) {});
        message["x"].CopyTo(OutOf(target)).Wait(kPatient);
        ASSERT_TRUE(Model().Holds(target, std::stoull(message.key())));
        // While releases lag, the device arena is full and the host's serves.
        if (message.path() == Path::kGpu) ++self.progress;
      }
    };
    EXPECT_TRUE(Raises<PeerLost>(receive_all));
  });
  ASSERT_TRUE(receiver.Progresses(20));
  sender.Kill();
  receiver.Finish();
}

TEST_F(GpuChannel, AReaderThatIsKilledInMidCopyFreesItsSlotAndNoSooner) {
  Worker sender = Start("sender");
  Worker receiver = Start("receiver");
  Send(sender, 1);
  Hold(receiver, 1);
  receiver.Run([](Self& self) {
    const TensorRef target = Model().Pattern(kSize, 0);
    static const Gate kForGood(Model());
    self.held[0]["x"].CopyTo(OutOf(target));
    self.held.clear();
  });
  Worker other = Start("other");
  Send(sender, 2, "other");
  EXPECT_EQ(Hold(other, 2), Path::kGpu);
  Release(other);
  EXPECT_TRUE(sender.Reaches("device_arena_used_bytes", kSize));
  receiver.Kill();
  EXPECT_TRUE(sender.Reaches("device_arena_used_bytes", 0));
  Send(sender, 3, "other");
  EXPECT_EQ(Hold(other, 3), Path::kGpu);
}

TEST_F(GpuChannel, AFullDeviceArenaLeavesMessagesToTheHosts) {
  Worker sender = Start("sender");
  Worker receiver = Start("receiver");
  for (std::uint64_t seed = 0; seed < 6; ++seed) Send(sender, seed);
  for (std::uint64_t seed = 0; seed < 6; ++seed)
    EXPECT_EQ(Hold(receiver, seed), seed < 4 ? Path::kGpu : Path::kShm);
  EXPECT_EQ(sender.Stat("path_fallbacks_total", "gpu_arena_full"), 2);
  EXPECT_EQ(sender.Stat("device_arena_mapped_bytes"), 16 * kMiB);
  Release(receiver);
  EXPECT_TRUE(sender.Reaches("arena_live_slots", 0));
  Send(sender, 7);
  EXPECT_EQ(Hold(receiver, 7), Path::kGpu);
}

TEST_F(GpuChannel, AReceiverThatSeesNoGpuGetsMessagesAndTicketsOnTheHost) {
  Worker sender = Start("sender");
  Worker receiver = Start("receiver", "CUDA_VISIBLE_DEVICES", "");
  Send(sender, 1);
  sender.Run([](Self& self) { self->Put({Model().Pattern(kSize, 2)}, {.key = "k"}); });
  receiver.Run([](Self& self) {
    std::uint64_t seed = 0;
    for (const Message& message : {self->Recv({.timeout = kPatient}), self->Get("sender", "k")}) {
      EXPECT_EQ(message.path(), Path::kShm);
      EXPECT_TRUE(HasPattern(message["x"].bytes(), kSize, ++seed));
    }
  });
  EXPECT_EQ(sender.Stat("path_fallbacks_total", "gpu_hidden"), 2);
}

TEST_F(GpuChannel, GpusAreKnownByUuidWhateverTheirOrdinals) {
  if (!IsStandIn()) GTEST_SKIP() << "it needs two GPUs";
  Worker sender = Start("sender", "CUDA_VISIBLE_DEVICES", "1");
  Worker hidden = Start("hidden", "CUDA_VISIBLE_DEVICES", "0");
  Worker peer = Start("peer");
  config.cuda_device = 0;
  Worker apart = Start("apart", "STAND_IN_NO_PEERS", "1");
  for (const char* name : {"hidden", "peer", "apart"}) Send(sender, 1, name);
  EXPECT_EQ(Hold(hidden, 1), Path::kShm);
  EXPECT_EQ(Hold(peer, 1), Path::kGpu);
  EXPECT_EQ(peer.Stat("device_bytes_total"), 0);
  EXPECT_EQ(Hold(apart, 1), Path::kShm);
  EXPECT_EQ(sender.Stat("path_fallbacks_total", "gpu_hidden"), 1);
  EXPECT_EQ(sender.Stat("path_fallbacks_total", "gpu_unreachable"), 1);
}

TEST_F(GpuChannel, ATargetOnAGpuThatCannotReadTheSendersIsFilledThroughTheHost) {
  if (!IsStandIn()) GTEST_SKIP() << "it needs two GPUs";
  Worker sender = Start("sender", "CUDA_VISIBLE_DEVICES", "1");
  config.cuda_device = 1;
  Worker receiver = Start("receiver", "STAND_IN_NO_PEERS", "1");
  Send(sender, 1);
  EXPECT_EQ(Hold(receiver, 1), Path::kGpu);
  EXPECT_EQ(receiver.Stat("device_bytes_total"), 2 * kSize);
}

TEST_F(GpuChannel, WhatTheDriverRefusesOnEitherSideGoesThroughTheHost) {
  if (!IsStandIn()) GTEST_SKIP() << "only the stand-in can do this";
  Worker sender = Start("sender");
  Worker poor = Start("poor");
  Worker receiver = Start("receiver");
  poor.Run([](Self&) { FailCalls("cuMemCreate", CUDA_ERROR_OUT_OF_MEMORY); });
  Send(poor, 1);
  EXPECT_EQ(Hold(receiver, 1), Path::kShm);
  EXPECT_EQ(poor.Stat("path_fallbacks_total", "gpu_arena_refused"), 1);

  receiver.Run([](Self&) { FailCalls("cuMemMap", CUDA_ERROR_OUT_OF_MEMORY); });
  Send(sender, 2);
  Send(sender, 3);
  EXPECT_EQ(Hold(receiver, 2), Path::kInline);
  EXPECT_EQ(Hold(receiver, 3), Path::kShm);
  EXPECT_EQ(sender.Stat("path_fallbacks_total", "gpu_refused"), 1);
  EXPECT_TRUE(sender.Reaches("device_arena_used_bytes", 0));
}

TEST_F(GpuChannel, AFewHostTensorsRideAlongAndManyKeepTheMessageOnTheHost) {
  Worker sender = Start("sender");
  Worker receiver = Start("receiver");
  for (const std::uint64_t size : {std::uint64_t{77}, kSize}) {
    sender.Run([=](Self& self) {
      self->Send("receiver", {PatternTensor(size, 2, "host"), Model().Pattern(kSize, 1)});
    });
    EXPECT_EQ(Hold(receiver, 1), size == kSize ? Path::kShm : Path::kGpu);
    receiver.Run(
        [=](Self& self) { EXPECT_TRUE(HasPattern(self.held.back()["host"].bytes(), size, 2)); });
  }
}

TEST_F(GpuChannel, APeerThatLeavesItOffSeesNoChange) {
  Worker sender = Start("sender");
  config.cuda_arena = 0;
  Worker receiver = Start("receiver");
  Send(sender, 1);
  EXPECT_EQ(Hold(receiver, 1), Path::kShm);
  EXPECT_EQ(sender.Stat("path_fallbacks_total") + sender.Stat("device_arena_mapped_bytes"), 0);
}

}  // namespace
}  // namespace tensorferry::testing
