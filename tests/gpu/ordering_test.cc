// What waits for a slow stream, and what does not.

#include <algorithm>
#include <future>

#include "gpu/gpu.h"

namespace tensorferry::testing {
namespace {

// Long enough for what must not happen to happen, if it is going to.
constexpr Duration kAWhile = 200ms;

bool AllAre(std::span<const std::byte> bytes, unsigned char value) {
  return !bytes.empty() && std::ranges::count(bytes, std::byte{value}) == std::ssize(bytes);
}

// The arena has room for one message.
class SlowStream : public GpuTest {
 protected:
  static constexpr std::uint64_t kSize = 3 * kMiB;

  SlowStream() { WarmUp(sender, receiver); }

  Config OneSlot() {
    config.arena_max = config.arena_segment = 4 * kMiB;
    config.Set("on_full", "wait");
    return config;
  }

  Message Recv() { return receiver.Recv({.timeout = kPatient}); }

  Endpoint sender{"sender", OneSlot()};
  Endpoint receiver{"receiver", config};
};

TEST_F(SlowStream, TheDescriptorLeavesOnlyWhenTheCopyHasEnded) {
  const TensorRef source = stream.Pattern(kSize, 1);
  Gate gate(stream);
  stream.Fill(source, 7);
  const Delivery delivery = sender.Send("receiver", {source}, {.blocking = false});
  sender.Send("receiver", {PatternTensor(8, 2)}, {.blocking = false});
  ASSERT_FALSE(receiver.TryRecv({.timeout = kAWhile}));
  EXPECT_FALSE(delivery.staged());

  gate.Open();
  EXPECT_TRUE(AllAre(Recv()["x"].bytes(), 7));
  EXPECT_TRUE(HasPattern(Recv()["x"].bytes(), 8, 2));
}

TEST_F(SlowStream, TheSlotIsReleasedOnlyWhenTheCopyHasEnded) {
  const TensorRef target = stream.Pattern(kSize, 0);
  sender.Send("receiver", {PatternTensor(kSize, 1)});
  Gate gate(stream);
  const Copy copy = Recv()["x"].CopyTo(OutOf(target));
  const Delivery next = sender.Send("receiver", {PatternTensor(kSize, 2)}, {.blocking = false});
  EXPECT_TRUE(Raises<Timeout>([&] { next.WaitStaged(kAWhile); }));
  EXPECT_TRUE(Raises<Timeout>([&] { copy.Wait(0s); }));

  gate.Open();
  EXPECT_TRUE(stream.Holds(target, 1));
  EXPECT_TRUE(HasPattern(Recv()["x"].bytes(), kSize, 2));
}

TEST_F(SlowStream, WorkQueuedAfterACopyToTheDeviceFollowsIt) {
  const TensorRef target = stream.Pattern(kSize, 0);
  for (unsigned char value = 1; value < 20; ++value) {
    sender.Send("receiver", {PatternTensor(kSize, value)});
    const Copy copy = Recv()["x"].CopyTo(OutOf(target));
    TensorRef tail = target;
    tail.data = static_cast<const std::byte*>(target.data) + kSize - 8;
    tail.shape = {8};
    stream.Fill(tail, value);
    copy.Wait(kPatient);
    ASSERT_TRUE(AllAre(stream.Bytes(tail), value));
  }
}

TEST_F(SlowStream, WorkQueuedAfterACopyFromTheDeviceFollowsIt) {
  const TensorRef host = PatternTensor(kSize, 0);
  for (std::uint64_t seed = 1; seed < 10; ++seed) {
    const TensorRef source = stream.Pattern(kSize, seed);
    const Copy copy = CopyTensor(source, OutOf(host));
    stream.Fill(source, 0);
    copy.Wait(kPatient);
    ASSERT_TRUE(HasPattern({static_cast<const std::byte*>(host.data), kSize}, kSize, seed));
    stream.Synchronize();  // Before the source is freed.
  }
}

TEST_F(SlowStream, ACopyToTheHostThatTimesOutIsNotDoneWhileItMayWrite) {
  REQUIRE_STAND_IN();
  const TensorRef host = PatternTensor(16 * kMiB, 0);
  const TensorRef source = stream.Pattern(16 * kMiB, 1);
  Gate gate(stream);
  const Copy copy = CopyTensor(source, OutOf(host), 0s);
  EXPECT_FALSE(copy.done());
  gate.Open();
  EXPECT_TRUE(Raises<Timeout>([&] { copy.Wait(); }, {"stream"}));
}

TEST_F(SlowStream, ASendThatTimesOutSendsNothingAndKeepsItsSlotFromOthers) {
  std::weak_ptr<const void> owner;
  TensorRef source = stream.Pattern(kSize, 1);
  owner = source.owner;
  Gate gate(stream);
  EXPECT_TRUE(Raises<Timeout>(
      [&] { sender.Send("receiver", {source}, {.request_id = "r", .timeout = 10ms}); },
      {"'r'", "stream"}));
  source = {};
  const Delivery next = sender.Send("receiver", {PatternTensor(kSize, 2)}, {.blocking = false});
  EXPECT_TRUE(Raises<Timeout>([&] { next.WaitStaged(kAWhile); }));
  EXPECT_FALSE(owner.expired());

  gate.Open();
  EXPECT_TRUE(HasPattern(Recv()["x"].bytes(), kSize, 2));
  EXPECT_TRUE(Eventually([&] { return owner.expired(); }));
  EXPECT_FALSE(receiver.TryRecv());
}

TEST_F(SlowStream, CancelAndCloseEndASendThatWaitsForIt) {
  const TensorRef source = stream.Pattern(kMiB, 1);
  const Gate gate(stream);
  const Delivery cancelled =
      sender.Send("receiver", {source}, {.request_id = "r", .blocking = false});
  ASSERT_TRUE(Eventually([&] { return sender.stats().at("arena_live_slots") == 1; }));
  sender.Cancel("r");
  EXPECT_TRUE(Raises<Cancelled>([&] { cancelled.Wait(kPatient); }));
  auto blocked = std::async(std::launch::async, [&] { sender.Send("receiver", {source}); });
  ASSERT_TRUE(Eventually([&] { return sender.stats().at("arena_live_slots") == 2; }));
  sender.Close();
  EXPECT_TRUE(Raises<Closed>([&] { blocked.get(); }));
}

TEST_F(SlowStream, ACopyOutlivesBothEndpoints) {
  const TensorRef target = stream.Pattern(kSize, 0);
  sender.Send("receiver", {PatternTensor(kSize, 1)});
  Gate gate(stream);
  std::promise<bool> succeeded;
  Recv()["x"].CopyTo(OutOf(target)).OnDone([&](const auto& failure) {
    succeeded.set_value(!failure);
  });
  // A real driver may wait for the stream when it unregisters memory.
  auto closed = std::async(std::launch::async, [&] {
    receiver.Close();
    sender.Close();
  });
  closed.wait_for(2s);
  gate.Open();
  closed.get();
  EXPECT_TRUE(succeeded.get_future().get());
  EXPECT_TRUE(stream.Holds(target, 1));
}

// A real GPU shares a few hardware queues among all streams, so there it is likely but not certain.
TEST_F(SlowStream, HoldsUpNoOtherStream) {
  REQUIRE_STAND_IN();
  const Stream other;
  const TensorRef slow = stream.Pattern(kMiB, 0);
  const TensorRef quick = other.Pattern(kMiB, 0);
  const TensorRef bytes = PatternTensor(kMiB, 1);
  const Gate gate(stream);
  const Copy waiting = CopyTensor(bytes, OutOf(slow));
  CopyTensor(bytes, OutOf(quick)).Wait(kPatient);
  sender.Send("receiver", {quick});
  EXPECT_TRUE(HasPattern(Recv()["x"].bytes(), kMiB, 1));
  EXPECT_FALSE(waiting.done());
}

TEST_F(SlowStream, WaitsSleep) {
  REQUIRE_STAND_IN();
  const TensorRef tensor = stream.Pattern(kSize, 1);
  const std::int64_t spins = DriverCount("spins");
  sender.Send("receiver", {tensor});
  Recv()["x"].CopyTo(OutOf(tensor)).Wait(kPatient);
  EXPECT_EQ(DriverCount("spins"), spins);
}

TEST_F(GpuTest, TheLegacyDefaultStreamIsFollowedToo) {
  Endpoint endpoint("", config);
  TensorRef source = stream.Pattern(kMiB, 1);
  source.device = Device();
  const device::Context& context = device::Context::Of(0);
  {
    const device::Context::Scope scope(context);
    const auto fill = TF_CUDA_ENTRY(context.driver(), cuMemsetD8Async, 3020);
    for (unsigned char value = 0; value <= 50; ++value) {
      ASSERT_EQ(fill(reinterpret_cast<CUdeviceptr>(source.data), value, kMiB, nullptr),
                CUDA_SUCCESS);
    }
  }
  EXPECT_TRUE(AllAre(endpoint.Get(endpoint.Put({source}))["x"].bytes(), 50));
  CUcontext current = nullptr;
  TF_CUDA_ENTRY(context.driver(), cuCtxGetCurrent, 4000)(&current);
  EXPECT_EQ(current, nullptr) << "the caller's thread has been left with a context";
}

TEST_F(GpuTest, AGraphCaptureIsRefusedOnItsStreamAndUnharmedOnAnother) {
  Endpoint endpoint("", config);
  const Stream capturing;
  const TensorRef captured = capturing.Pattern(kMiB, 1);
  const TensorRef source = stream.Pattern(kMiB, 2);
  const device::Context& context = device::Context::Of(0);
  auto* const handle = static_cast<CUstream>(capturing.device().stream);
  const device::Context::Scope scope(context);
  ASSERT_EQ(TF_CUDA_ENTRY(context.driver(), cuStreamBeginCapture, 10010)(
                handle, CU_STREAM_CAPTURE_MODE_GLOBAL),
            CUDA_SUCCESS);
  std::async(std::launch::async, [&] {
    EXPECT_TRUE(Raises<InvalidArgument>([&] { endpoint.Put({captured}); }, {"'x'", "graph"}));
    EXPECT_TRUE(HasPattern(endpoint.Get(endpoint.Put({source}))["x"].bytes(), kMiB, 2));
  }).get();
  CUgraph graph = nullptr;
  EXPECT_EQ(TF_CUDA_ENTRY(context.driver(), cuStreamEndCapture, 10000)(handle, &graph),
            CUDA_SUCCESS);
}

}  // namespace
}  // namespace tensorferry::testing
