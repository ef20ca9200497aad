#include "device/cuda/registrar.h"

#include "base/log.h"
#include "base/text.h"
#include "device/cuda/driver.h"

namespace tensorferry::device {
namespace {

class CudaRegistrar final : public memory::Registrar {
 public:
  // The primary context is the one that frameworks use. It is kept for the life of the process, and
  // its flags are theirs to set.
  explicit CudaRegistrar(int ordinal) : driver_(Driver::Load()) {
    CUdevice device = 0;
    driver_.Require(driver_.device_get(&device, ordinal), "cuDeviceGet");
    driver_.Require(driver_.primary_context_retain(&context_, device), "cuDevicePrimaryCtxRetain");
  }

  std::optional<std::string> Register(memory::Pages pages, bool read_only) override {
    const unsigned flags =
        CU_MEMHOSTREGISTER_PORTABLE | (read_only ? CU_MEMHOSTREGISTER_READ_ONLY : 0);
    const ContextScope scope(driver_, context_);
    CUresult result = scope.result();
    if (result == CUDA_SUCCESS) result = driver_.host_register(pages.data(), pages.size(), flags);
    if (result == CUDA_SUCCESS) return std::nullopt;
    return driver_.Describe(result);
  }

  void Unregister(memory::Pages pages) override {
    const ContextScope scope(driver_, context_);
    CUresult result = scope.result();
    if (result == CUDA_SUCCESS) result = driver_.host_unregister(pages.data());
    // At exit the driver may have shut down first, which unregisters everything.
    if (result == CUDA_SUCCESS || result == CUDA_ERROR_DEINITIALIZED || !warnings_.Allow()) return;
    base::Log(LogLevel::kWarning, "unregistering {} from CUDA failed with {}",
              base::FormatBytes(pages.size()), driver_.Describe(result));
  }

 private:
  Driver driver_;
  CUcontext context_ = nullptr;
  base::RateLimit warnings_{std::chrono::minutes(1)};
};

}  // namespace

std::unique_ptr<memory::Registrar> MakeCudaRegistrar(int ordinal) {
  return std::make_unique<CudaRegistrar>(ordinal);
}

}  // namespace tensorferry::device
