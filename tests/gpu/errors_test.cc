// A CUDA error fails one transfer, and leaks nothing.

#include <unistd.h>

#include <numeric>

#include "gpu/gpu.h"
#include "support/child.h"
#include "support/warnings.h"

namespace tensorferry::testing {
namespace {

class Errors : public GpuTest {
 protected:
  bool NothingIsHeld() {
    return Eventually(
        [&] { return sender.stats().at("arena_live_slots") == 0 && DriverCount("events") == 0; });
  }

  Endpoint sender{"sender", config};
  Endpoint receiver{"receiver", config};
};

TEST_F(Errors, AnAddressThatIsNotOnTheDeviceIsRefused) {
  TensorRef host = PatternTensor(kMiB, 1);
  host.device = stream.device();
  EXPECT_TRUE(Raises<InvalidArgument>([&] { sender.Send("receiver", {host}); },
                                      {"'x'", "not in any GPU's memory"}));
  TensorRef wild = stream.Pattern(kKiB, 1);
  wild.shape = {2};
  wild.strides = {std::int64_t{1} << 45};
  EXPECT_TRUE(Raises<InvalidArgument>([&] { sender.Put({wild}); }, {"'x'", "offset"}));
  wild.device->ordinal = 99;
  EXPECT_TRUE(Raises<ConfigError>([&] { sender.Put({wild}); }, {"'x'", "no CUDA device 99"}));
  EXPECT_FALSE(receiver.TryRecv());
}

TEST_F(Errors, ATensorOnAnotherDeviceIsRefused) {
  REQUIRE_STAND_IN();
  TensorRef tensor = stream.Pattern(kKiB, 1);
  tensor.device = Device{1};
  EXPECT_TRUE(Raises<InvalidArgument>([&] { sender.Put({tensor}); }, {"is on device 0"}));
}

TEST_F(Errors, WhicheverCallFailsOnlyThatTransferDoes) {
  REQUIRE_STAND_IN();
  TensorRef paged = stream.Pattern(64 * kKiB, 1, "paged");
  paged.shape = {64, 1024};
  paged.pages = PageList{{9, 7, 5, 3, 1, 0}};
  const std::vector<TensorRef> sources = {paged, stream.Pattern(kMiB, 2)};
  const TensorRef target = stream.Pattern(kMiB, 0);
  const auto transfer = [&] {
    sender.Send("receiver", sources);
    receiver.Recv({.timeout = kPatient}).CopyTo({OutOf(paged), OutOf(target)}).Wait(kPatient);
  };
  for (const char* entry :
       {"cuStreamCreateWithPriority", "cuPointerGetAttributes", "cuStreamIsCapturing",
        "cuEventCreate", "cuEventRecord", "cuEventSynchronize", "cuStreamWaitEvent",
        "cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync", "cuLaunchKernel"}) {
    int failures = 0;
    for (bool failed = true; failed; failures += failed ? 1 : 0) {
      FailCalls(entry, CUDA_ERROR_INVALID_VALUE, failures, 1);
      failed = Raises<DeviceError>(transfer, {"CUDA device 0", "CUDA_ERROR_INVALID_VALUE"});
      ASSERT_TRUE(NothingIsHeld()) << entry << " after " << failures;
      ASSERT_FALSE(receiver.TryRecv());
    }
    FailCalls(entry, CUDA_SUCCESS, 0, 0);
    EXPECT_GT(failures, 0) << entry;
    stream.Fill(target, 0);
    transfer();
    ASSERT_TRUE(stream.Holds(target, 2)) << entry;
    ASSERT_TRUE(NothingIsHeld());
  }
}

TEST_F(Errors, ABrokenContextFailsItsCopiesAndLeavesHostTensorsWorking) {
  REQUIRE_STAND_IN();
  const TensorRef tensor = stream.Pattern(kMiB, 1);
  sender.Send("receiver", {tensor});
  Gate gate(stream);
  const Copy copy = receiver.Recv({.timeout = kPatient})["x"].CopyTo(OutOf(tensor));
  const Delivery delivery =
      sender.Send("receiver", {tensor}, {.request_id = "r", .blocking = false});
  ASSERT_TRUE(Eventually([&] { return sender.stats().at("arena_live_slots") == 2; }));
  BreakContext(0);
  EXPECT_TRUE(Raises<DeviceError>([&] { copy.Wait(kPatient); }, {"ILLEGAL_ADDRESS"}));
  EXPECT_TRUE(Raises<DeviceError>([&] { delivery.Wait(kPatient); }, {"'r'", "ILLEGAL_ADDRESS"}));
  EXPECT_TRUE(NothingIsHeld());
  EXPECT_TRUE(Mentions(sender.metrics_text(), {"code=\"device\""}));

  sender.Send("receiver", {PatternTensor(kMiB, 2)});
  EXPECT_TRUE(Raises<Expired>([&] { receiver.Recv({.timeout = kPatient}); }, {"'r'", "ILLEGAL"}));
  EXPECT_TRUE(HasPattern(receiver.Recv({.timeout = kPatient})["x"].bytes(), kMiB, 2));
}

TEST_F(Errors, AFailedCopyThatNobodyWaitsForIsLogged) {
  REQUIRE_STAND_IN();
  const TensorRef target = stream.Pattern(kKiB, 1);
  std::promise<std::string> logged;
  SetLogSink([&](LogLevel level, std::string_view line) {
    if (level == LogLevel::kError) logged.set_value(std::string(line));
  });
  FailCalls("cuEventSynchronize", CUDA_ERROR_ILLEGAL_ADDRESS, 0, 1);
  CopyTensor(PatternTensor(kKiB, 2), OutOf(target));
  EXPECT_TRUE(Mentions(logged.get_future().get(), {"nobody has seen", "ILLEGAL_ADDRESS"}));
  SetLogSink(nullptr);
}

TEST_F(GpuTest, RefusedRegistrationWarnsOnceAndTransfersWork) {
  REQUIRE_STAND_IN();
  const Warnings warnings;
  FailCalls("cuMemHostRegister", CUDA_ERROR_OUT_OF_MEMORY);
  FailCalls("cuMemHostAlloc", CUDA_ERROR_OUT_OF_MEMORY, 1);
  config.cuda_device = 0;
  config.arena_segment = 4 * kMiB;
  Endpoint endpoint("", config);
  const TensorRef target = stream.Pattern(3 * kMiB, 0);
  std::vector<Message> held;
  for (std::uint64_t seed = 1; seed < 4; ++seed) {
    held.push_back(endpoint.Get(endpoint.Put({stream.Pattern(3 * kMiB, seed)})));
    held.back()["x"].CopyTo(OutOf(target));
    EXPECT_TRUE(stream.Holds(target, seed));
  }
  EXPECT_EQ(warnings.Count({"registering", "MiB", "CUDA_ERROR_OUT_OF_MEMORY (2)"}), 1);
  EXPECT_TRUE(Eventually([&] { return endpoint.stats().at("pinned_bytes") == 0; }));
  EXPECT_GE(endpoint.stats().at("pin_failures_total"), 3);
}

TEST_F(GpuTest, ClosingUnregistersEverything) {
  REQUIRE_STAND_IN();
  {
    Endpoint sender("sender", config);
    Endpoint receiver("receiver", config);
    WarmUp(sender, receiver);
    EXPECT_GT(DriverCount("registered bytes"), 0);
  }
  EXPECT_TRUE(Eventually([] { return DriverCount("registered bytes") == 0; }));
}

TEST_F(GpuTest, AForkedChildIsToldThatCudaDoesNotSurvive) {
  TensorRef tensor = stream.Pattern(kKiB, 1);
  InChild([&] {
    Endpoint endpoint("", config);
    EXPECT_TRUE(Raises<ConfigError>([&] { endpoint.Put({tensor}); }, {"'x'", "fork"}));
    EXPECT_TRUE(
        HasPattern(endpoint.Get(endpoint.Put({PatternTensor(kMiB, 2)}))["x"].bytes(), kMiB, 2));
  });
}

}  // namespace
}  // namespace tensorferry::testing
