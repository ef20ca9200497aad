// What an engine needs to move KV caches beside its model.

#include <algorithm>
#include <cstdlib>
#include <future>
#include <list>

#include "gpu/gpu.h"

namespace tensorferry::testing {
namespace {

class KvCaches : public GpuTest {
 protected:
  // For an endpoint on a node of its own.
  Config Apart() {
    Config apart = other_nodes_.emplace_back().config();
    apart.listen = "tcp://127.0.0.1:0";
    return apart;
  }

  static double Bounced(const Endpoint& endpoint) {
    const std::string text = endpoint.metrics_text();
    const std::string label = "via=\"bounce\"} ";
    return std::stod(text.substr(text.find(label) + label.size()));
  }

 private:
  std::list<Sandbox> other_nodes_;
};

TEST_F(KvCaches, FourInFlightAreNotBouncedFromAColdStart) {
  // On a real GPU, together more than half of the largest default arena.
  const std::uint64_t size = LoadDriver() ? 24 * kMiB : 1280 * kMiB;
  Endpoint prefill("prefill", config);
  Endpoint decode("decode", config);
  EXPECT_GE(prefill.stats().at("pinned_limit_bytes"), 2 * prefill.stats().at("arena_limit_bytes"));
  const TensorRef source = stream.Pattern(size, 1);
  const TensorRef target = stream.Pattern(size, 0);
  std::vector<std::string> tickets(4);
  for (std::string& ticket : tickets) ticket = prefill.Put({source});
  for (const std::string& ticket : tickets) decode.Get(ticket, {.into = {OutOf(target)}});
  EXPECT_TRUE(stream.Holds(target, 1));
  EXPECT_EQ(decode.stats().at("device_bytes_total"), 8 * size);
  EXPECT_EQ(Bounced(decode), 0);
}

TEST_F(KvCaches, ASegmentOverTheBudgetIsPinnedOnceAnotherGoes) {
  config.pin_max = 8 * kMiB;
  const TensorRef tensor = stream.Pattern(8 * kMiB, 1);
  Endpoint first("first", config);
  Endpoint second("second", config);
  first.Put({tensor});
  second.Drop(second.Put({tensor}));
  ASSERT_EQ(Bounced(second), 8 * kMiB);
  first.Close();
  EXPECT_TRUE(Eventually([&] {
    const double before = Bounced(second);
    second.Drop(second.Put({tensor}));
    return Bounced(second) == before;
  }));
}

TEST_F(KvCaches, ASlowRegistrationHoldsUpNoCopy) {
  REQUIRE_STAND_IN();
  Endpoint sender("sender", config);
  Endpoint receiver("receiver", config);
  WarmUp(sender, receiver);
  const TensorRef tensor = stream.Pattern(4 * kKiB, 0);
  const std::vector<std::byte> memory(kMiB);
  HoldDriver("cuMemHostRegister");
  auto pinned = std::async(std::launch::async, [&] { return Pin(memory).registered(); });
  ASSERT_TRUE(Eventually([] { return DriverCount("held") > 0; }));
  CopyTensor(PatternTensor(4 * kKiB, 1), OutOf(tensor)).Wait(kPatient);
  EXPECT_TRUE(stream.Holds(tensor, 1));
  HoldDriver("cuMemHostRegister", false);
  EXPECT_TRUE(pinned.get());
}

TEST_F(KvCaches, TheModelsStreamDoesNotWaitForALoad) {
  REQUIRE_STAND_IN();
  Endpoint endpoint("", config);
  const std::string ticket = endpoint.Put({PatternTensor(kMiB, 1)});
  const TensorRef cache = stream.Pattern(kMiB, 0);
  const TensorRef activations = stream.Pattern(kKiB, 2);
  const std::int64_t copies = DriverCount("cuMemcpyHtoDAsync");
  HoldDriver("side streams");
  auto load =
      std::async(std::launch::async, [&] { endpoint.Get(ticket, {.into = {OutOf(cache)}}); });
  ASSERT_TRUE(Eventually([&] { return DriverCount("cuMemcpyHtoDAsync") > copies; }));
  EXPECT_EQ(load.wait_for(100ms), std::future_status::timeout);
  EXPECT_TRUE(stream.Holds(activations, 2));
  HoldDriver("side streams", false);
  load.get();
  EXPECT_TRUE(stream.Holds(cache, 1));
}

TEST_F(KvCaches, AMarkOrdersACopyAfterEarlierWorkAlone) {
  Endpoint sender("sender", config);
  Endpoint receiver("receiver", config);
  WarmUp(sender, receiver);
  TensorRef layer = stream.Pattern(kMiB, 1);
  Gate earlier(stream);
  stream.Fill(layer, 7);
  layer.device = MarkStream(stream.device());
  const Gate later(stream);
  auto saved = std::async(std::launch::async, [&] { return sender.Put({layer}); });
  EXPECT_EQ(saved.wait_for(100ms), std::future_status::timeout);
  earlier.Open();
  const Tensor tensor = receiver.Get(saved.get())["x"];
  EXPECT_EQ(std::ranges::count(tensor.bytes(), std::byte{7}), kMiB);
}

TEST_F(KvCaches, AMarkedCopyDoesNotQueueBehindACopyThatWaitsForLaterWork) {
  Endpoint sender("sender", config);
  Endpoint receiver("receiver", config);
  WarmUp(sender, receiver);
  TensorRef early = stream.Pattern(kMiB, 1);
  const TensorRef late = stream.Pattern(kMiB, 2);
  early.device = MarkStream(stream.device());
  Gate later(stream);
  const Delivery waiting = sender.Send("receiver", {late}, {.blocking = false});
  std::this_thread::sleep_for(100ms);  // For its copy to be queued.
  const std::string ticket = sender.Put({early}, {.timeout = 10s});
  EXPECT_TRUE(HasPattern(receiver.Get(ticket)["x"].bytes(), kMiB, 1));
  later.Open();
  waiting.Wait(kPatient);
  receiver.Recv();
}

TEST_F(KvCaches, ATargetIsNeverWrittenLaterThanAGetThatTimedOut) {
  Endpoint sender("sender", config);
  Endpoint receiver("receiver", config);
  WarmUp(sender, receiver);
  const std::string ticket = sender.Put({PatternTensor(kMiB, 1)});
  const TensorRef cache = stream.Pattern(kMiB, 2);
  Gate gate(stream);
  EXPECT_THROW(receiver.Get(ticket, {.timeout = 300ms, .into = {OutOf(cache)}}), Timeout);
  gate.Open();
  EXPECT_TRUE(stream.Holds(cache, 2));
  if (LoadDriver()) HoldDriver("side streams");
  auto again = std::async(std::launch::async, [&] {
    receiver.Get(ticket, {.timeout = 300ms, .into = {OutOf(cache)}});
  });
  if (LoadDriver()) {
    EXPECT_EQ(again.wait_for(600ms), std::future_status::timeout);
    HoldDriver("side streams", false);
  }
  again.get();
  EXPECT_TRUE(stream.Holds(cache, 1));
}

TEST_F(KvCaches, BytesCrossTheNetworkWhileLaterOnesAreStillOnTheGpu) {
  REQUIRE_STAND_IN();
  config.listen = "tcp://127.0.0.1:0";
  Endpoint sender("sender", Apart());
  Endpoint receiver("receiver", config);
  WarmUp(sender, receiver);
  ASSERT_TRUE(Eventually([&] { return receiver.stats().at("arena_live_slots") == 0; }));
  // Only the second tensor needs the kernel, which is held.
  TensorRef paged = stream.Pattern(8 * kKiB, 2, "paged");
  paged.shape = {8, 1024};
  paged.pages = PageList{{0, 2, 4, 6, 1, 3}};
  const TensorRef dense = stream.Pattern(8 * kMiB, 1);
  HoldDriver("kernels");
  const Delivery delivery = sender.Send(receiver.address(), {dense, paged}, {.blocking = false});
  EXPECT_TRUE(Eventually([&] { return receiver.stats().at("arena_used_bytes") >= 8 * kMiB; }));
  EXPECT_FALSE(delivery.staged());
  HoldDriver("kernels", false);
  EXPECT_TRUE(HasPattern(receiver.Recv({.timeout = kPatient})["x"].bytes(), 8 * kMiB, 1));
}

TEST_F(KvCaches, AGetAcrossNodesCopiesToTheGpuWhileBytesArrive) {
  REQUIRE_STAND_IN();
  Endpoint owner("owner", Apart());
  Endpoint reader("reader", config);
  const std::string ticket = owner.Put({PatternTensor(64 * kMiB, 1)}, {.readers = std::nullopt});
  const TensorRef cache = stream.Pattern(64 * kMiB, 0);
  // A reader that gets no core until the last byte has come makes only one copy.
  EXPECT_TRUE(Eventually([&] {
    stream.Fill(cache, 0);
    const std::int64_t before = DriverCount("cuStreamWaitEvent");
    reader.Get(ticket, {.into = {OutOf(cache)}});
    return DriverCount("cuStreamWaitEvent") > before + 1;
  }));
  EXPECT_TRUE(stream.Holds(cache, 1));
}

TEST_F(KvCaches, TheLayersOfAPagedCacheCrossInOneCopy) {
  REQUIRE_STAND_IN();
  Endpoint endpoint("", config);
  std::vector<TensorRef> layers;
  for (int i = 0; i < 20; ++i) {
    TensorRef& layer = layers.emplace_back(stream.Pattern(16 * kKiB, i, std::to_string(i)));
    layer.shape = {16, 1024};
    layer.pages = PageList{{0, 2, 4, 6, 8, 10, 12}};
  }
  const std::int64_t before = DriverCount("cuMemcpyDtoHAsync");
  const Message message = endpoint.Get(endpoint.Put(layers));
  EXPECT_EQ(DriverCount("cuMemcpyDtoHAsync"), before + 1);
  for (int i = 0; i < 20; ++i) EXPECT_TRUE(HasPattern(message.at(i).bytes().first(kKiB), kKiB, i));
}

TEST_F(KvCaches, MemoryThatTheApplicationPinnedIsReachedDirectly) {
  const Endpoint observer("", config);
  const device::Context& context = device::Context::Of(0);
  const device::Context::Scope scope(context);
  void* pinned = nullptr;
  TF_CUDA_CHECK(context, cuMemHostAlloc, &pinned, 3 * kMiB, 0);
  const std::span bytes(static_cast<std::byte*>(pinned) + kMiB, 2 * kMiB);
  CopyTensor(stream.Pattern(2 * kMiB, 1), {"x", bytes.data(), kUInt8, {2 * kMiB}}).Wait(kPatient);
  EXPECT_TRUE(HasPattern(bytes, 2 * kMiB, 1));
  EXPECT_EQ(Bounced(observer), 0);
}

TEST_F(KvCaches, AProfilerSeesStagingAndCopies) {
  REQUIRE_STAND_IN();
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread reads the environment yet.
  ::setenv("NVTX_INJECTION64_PATH", "libcuda.so.1", 1);
  Endpoint sender("sender", config);
  Endpoint receiver("receiver", config);
  WarmUp(sender, receiver);
  for (const std::string name : {"stage", "register", "copy from GPU", "copy to GPU"})
    EXPECT_GT(DriverCount(("range tensorferry: " + name).c_str()), 0) << name;
}

}  // namespace
}  // namespace tensorferry::testing
