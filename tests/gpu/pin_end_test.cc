// The end of a Pin waits for copies that go through bounce buffers, as it does for direct ones.

#include <future>
#include <optional>
#include <thread>
#include <vector>

#include "gpu/gpu.h"

namespace tensorferry::testing {
namespace {

class PinEnd : public GpuTest {
 protected:
  static constexpr std::int64_t kBytes = 64 * kKiB;

  // Queues a copy into `host` that cannot run before the gate opens.
  void QueueCopy() {
    gate.emplace(stream);
    CopyTensor(source, {.data = host.data(), .dtype = kUInt8, .shape = {kBytes}});
  }

  void ExpectToWaitForTheCopy(std::optional<Pin>& pin) {
    auto copied = std::async(std::launch::async, [&] {
      pin.reset();
      return static_cast<bool>(HasPattern(host, kBytes, 1));
    });
    EXPECT_EQ(copied.wait_for(200ms), std::future_status::timeout);
    gate.reset();
    EXPECT_TRUE(copied.get());
  }

  std::vector<std::byte> host = std::vector<std::byte>(kBytes);
  TensorRef source = stream.Pattern(kBytes, 1);
  std::optional<Gate> gate;
};

TEST_F(PinEnd, WaitsWhenItsRegistrationWasRefused) {
  REQUIRE_STAND_IN();
  FailCalls("cuMemHostRegister", CUDA_ERROR_OUT_OF_MEMORY);
  std::optional<Pin> pin(std::in_place, host, 0);
  ASSERT_FALSE(pin->registered());
  QueueCopy();
  ExpectToWaitForTheCopy(pin);
}

TEST_F(PinEnd, APinThatAppearsWhileACopyIsQueuedIsNotTakenForAnothers) {
  REQUIRE_STAND_IN();
  const auto copy = [&] {
    CopyTensor({.data = host.data(), .dtype = kUInt8, .shape = {kBytes / 2}},
               {.data = const_cast<void*>(source.data),
                .dtype = kUInt8,
                .shape = {kBytes / 2},
                .device = source.device})
        .Wait(kPatient);
  };
  const auto hold = [](const char* what, bool held) {
    HoldDriver(what, held);
    std::this_thread::sleep_for(200ms);
  };
  copy();
  hold("cuStreamWaitEvent", true);
  auto copied = std::async(std::launch::async, copy);
  ASSERT_TRUE(Eventually([] { return DriverCount("held") > 0; }));
  hold("side streams", true);
  hold("cuPointerGetAttributes", true);
  hold("cuStreamWaitEvent", false);
  // The copy has found no pin of ours, and is asking the driver.
  const Pin first({host.data(), kBytes * 3 / 4}, 0);
  hold("cuPointerGetAttributes", false);
  auto second = std::async(std::launch::async,
                           [&] { return Pin(std::span(host).last(kBytes / 2), 0).registered(); });
  EXPECT_EQ(second.wait_for(200ms), std::future_status::timeout);
  HoldDriver("side streams", false);
  copied.get();
  EXPECT_TRUE(second.get());
}

TEST_F(PinEnd, WaitsForACopyThatWasQueuedBeforeItBegan) {
  REQUIRE_STAND_IN();
  QueueCopy();
  std::optional<Pin> pin(std::in_place, host, 0);
  // A Pin of other memory waits for nothing.
  const std::vector<std::byte> other(kBytes);
  EXPECT_TRUE(Pin(other, 0).registered());
  ExpectToWaitForTheCopy(pin);
}

}  // namespace
}  // namespace tensorferry::testing
