// The stand-in refuses what a real driver does. Otherwise the other tests would prove little.

#include <sys/mman.h>

#include "gpu/gpu.h"

namespace tensorferry::testing {
namespace {

constexpr std::size_t kHalf = 64 * kKiB;

std::byte* MapHalves() {
  return static_cast<std::byte*>(
      ::mmap(nullptr, 2 * kHalf, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

TEST(StandIn, RejectsMisuse) {
  REQUIRE_STAND_IN();
  const Stream stream;
  const device::Context& context = device::Context::Of(0);
  const device::Driver& driver = context.driver();
  std::byte* const host = MapHalves();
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

TEST(StandIn, EndsTheProcessForWhatWouldCorruptMemory) {
  REQUIRE_STAND_IN();
  const auto read_the_device = [] {
    const auto memory = Stream().Allocate(kHalf);
    return *static_cast<const volatile std::byte*>(memory.get());
  };
  EXPECT_DEATH(read_the_device(), "");
  const auto unmap_too_soon = [] {
    std::byte* const host = MapHalves();
    const Pin pin({host, kHalf}, 0);
    // Not munmap: a sanitizer maps its own memory into the hole, which then looks the same.
    ASSERT_EQ(::mmap(host, kHalf, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), host);
  };
  EXPECT_DEATH(unmap_too_soon(), "unmapped while registered");
}

}  // namespace
}  // namespace tensorferry::testing
