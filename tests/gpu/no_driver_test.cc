// The same program, where no driver has been loaded and none is installed.

#include <dlfcn.h>

#include "gpu/gpu.h"
#include "support/warnings.h"

namespace tensorferry::testing {
namespace {

TEST(NoDriver, HostTensorsAndLocksWorkAndADeviceTensorSaysWhyNot) {
  if (::dlopen("libcuda.so.1", RTLD_NOW) != nullptr) GTEST_SKIP() << "there is a driver";
  const Warnings warnings;
  const Sandbox node;
  Config config = node.config();
  config.cuda_device = 0;
  Endpoint endpoint("", config);
  TensorRef tensor = PatternTensor(kMiB, 1);
  EXPECT_TRUE(HasPattern(endpoint.Get(endpoint.Put({tensor}))["x"].bytes(), kMiB, 1));
  const Pin pin({static_cast<const std::byte*>(tensor.data), kKiB});
  EXPECT_TRUE(pin.locked());
  EXPECT_TRUE(Mentions(pin.reason(), {"no CUDA driver"}));
  tensor.device = Device();
  EXPECT_TRUE(Raises<ConfigError>([&] { endpoint.Put({tensor}); }, {"'x'", "no CUDA driver"}));
  EXPECT_EQ(warnings.Count({"no CUDA driver"}), 1);
}

}  // namespace
}  // namespace tensorferry::testing
