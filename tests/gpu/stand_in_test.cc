// The stand-in refuses what a real driver does. Otherwise the other tests would prove little.

#include <sys/mman.h>

#include "gpu/gpu.h"

namespace tensorferry::testing {
namespace {

// It has no Sandbox, which a death test would leave behind.
class StandIn : public ::testing::Test {
 protected:
  static constexpr std::size_t kHalf = 64 * kKiB;

  void SetUp() override { REQUIRE_STAND_IN(); }

  Stream stream;
  const device::Context& context = device::Context::Of(0);
  const device::Driver& driver = context.driver();
  std::byte* host = static_cast<std::byte*>(
      ::mmap(nullptr, 2 * kHalf, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
};

TEST_F(StandIn, RejectsMisuse) {
  EXPECT_TRUE(Raises<ConfigError>([&] { driver.Find("cuMemAlloc", CUDA_VERSION); }, {"lacks"}));
  EXPECT_EQ(driver.call_cuMemHostRegister(host, kHalf, 0), CUDA_ERROR_INVALID_CONTEXT);
  const device::Context::Scope scope(context);
  ASSERT_EQ(driver.call_cuMemHostRegister(host, kHalf, 0), CUDA_SUCCESS);
  EXPECT_EQ(driver.call_cuMemHostRegister(host, 2 * kHalf, 0),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  const auto memory = stream.Allocate(2 * kHalf);
  const auto spanning = [&] { stream.Upload({host, 2 * kHalf}, memory.get()); };
  EXPECT_TRUE(Raises<DeviceError>(spanning));
  ASSERT_EQ(::mprotect(host + kHalf, kHalf, PROT_READ), 0);
  EXPECT_EQ(driver.call_cuMemHostRegister(host + kHalf, kHalf, 0), CUDA_ERROR_INVALID_VALUE);
  ASSERT_EQ(driver.call_cuMemHostRegister(host + kHalf, kHalf, CU_MEMHOSTREGISTER_READ_ONLY),
            CUDA_SUCCESS);
  EXPECT_TRUE(Raises<DeviceError>(spanning));
}

TEST_F(StandIn, EndsTheProcessForWhatWouldCorruptMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto memory = stream.Allocate(kHalf);
  EXPECT_DEATH(
      static_cast<void>(*static_cast<const volatile std::byte*>(memory.get()) == std::byte{}), "");
  const device::Context::Scope scope(context);
  ASSERT_EQ(driver.call_cuMemHostRegister(host, kHalf, 0), CUDA_SUCCESS);
  ASSERT_EQ(::munmap(host, kHalf), 0);
  EXPECT_DEATH(driver.call_cuMemHostUnregister(host), "unmapped while registered");
}

}  // namespace
}  // namespace tensorferry::testing
