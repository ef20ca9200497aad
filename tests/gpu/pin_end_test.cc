// The end of a Pin waits for copies that go through bounce buffers, as it does for direct ones.

#include <future>
#include <optional>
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
