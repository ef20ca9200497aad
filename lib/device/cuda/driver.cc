#include "device/cuda/driver.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::device {
namespace {

template <typename Function>
void Find(PFN_cuGetProcAddress_v11030 get_proc_address, const char* name, int version,
          Function& function) {
  void* address = nullptr;
  const CUresult result = get_proc_address(name, &address, version, CU_GET_PROC_ADDRESS_DEFAULT);
  if (result == CUDA_ERROR_STUB_LIBRARY) {
    throw ConfigError("libcuda.so.1 is the Toolkit's stub, not a driver (check LD_LIBRARY_PATH)");
  }
  // It can succeed and still find nothing.
  if (result != CUDA_SUCCESS || address == nullptr) {
    throw ConfigError(fmt::format("the CUDA driver lacks {} at version {}", name, version));
  }
  function = reinterpret_cast<Function>(address);
}

}  // namespace

Driver Driver::Load() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps it per thread.
    throw ConfigError("there is no CUDA driver: " + base::Quote(::dlerror()));
  }
  // The symbol without a suffix keeps its first signature in every later driver.
  const auto get =
      reinterpret_cast<PFN_cuGetProcAddress_v11030>(::dlsym(library, "cuGetProcAddress"));
  if (get == nullptr) throw ConfigError("the CUDA driver is older than 11.3");

  Driver driver;
  Find(get, "cuGetErrorName", 6000, driver.get_error_name);
  Find(get, "cuInit", 2000, driver.init);
  Find(get, "cuDeviceGet", 2000, driver.device_get);
  Find(get, "cuDevicePrimaryCtxRetain", 7000, driver.primary_context_retain);
  Find(get, "cuCtxPushCurrent", 4000, driver.context_push);
  Find(get, "cuCtxPopCurrent", 4000, driver.context_pop);
  Find(get, "cuThreadExchangeStreamCaptureMode", 10010, driver.exchange_capture_mode);
  Find(get, "cuMemHostRegister", 6050, driver.host_register);
  Find(get, "cuMemHostUnregister", 4000, driver.host_unregister);
  driver.Require(driver.init(0), "cuInit");
  return driver;
}

std::string Driver::Describe(CUresult result) const {
  const char* name = nullptr;
  if (get_error_name(result, &name) != CUDA_SUCCESS || name == nullptr) name = "CUDA error";
  return fmt::format("{} ({})", name, static_cast<int>(result));
}

void Driver::Require(CUresult result, const std::string& call) const {
  if (result != CUDA_SUCCESS) {
    throw ConfigError(fmt::format("{} failed with {}", call, Describe(result)));
  }
}

ContextScope::ContextScope(const Driver& driver, CUcontext context)
    : driver_(driver), result_(driver.context_push(context)) {
  if (result_ == CUDA_SUCCESS) driver_.exchange_capture_mode(&other_mode_);
}

ContextScope::~ContextScope() {
  if (result_ != CUDA_SUCCESS) return;
  driver_.exchange_capture_mode(&other_mode_);
  CUcontext popped = nullptr;
  driver_.context_pop(&popped);
}

}  // namespace tensorferry::device
