#include "device/cuda/driver.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::device {

Driver::Driver() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps it per thread.
    throw ConfigError("there is no CUDA driver: " + base::Quote(::dlerror()));
  }
  // The symbol without a suffix keeps its first signature in every later driver.
  get_proc_address_ =
      reinterpret_cast<PFN_cuGetProcAddress_v11030>(::dlsym(library, "cuGetProcAddress"));
  if (get_proc_address_ == nullptr) throw ConfigError("the CUDA driver is older than 11.3");

#define TF_FIND_ENTRY(name, version) \
  call_##name = reinterpret_cast<PFN_##name##_v##version>(Find(#name, version));
  TF_CUDA_ENTRIES(TF_FIND_ENTRY)
#undef TF_FIND_ENTRY

  if (const CUresult result = call_cuInit(0); result != CUDA_SUCCESS) {
    throw ConfigError(
        fmt::format("cuInit failed with {}{}", Describe(result),
                    result == CUDA_ERROR_NOT_INITIALIZED
                        ? ". CUDA does not survive fork: start this process afresh, as with spawn"
                        : ""));
  }
}

void* Driver::Find(const char* name, int version) const {
  void* address = nullptr;
  const CUresult result = get_proc_address_(name, &address, version, CU_GET_PROC_ADDRESS_DEFAULT);
  if (result == CUDA_ERROR_STUB_LIBRARY) {
    throw ConfigError("libcuda.so.1 is the Toolkit's stub, not a driver (check LD_LIBRARY_PATH)");
  }
  // It can succeed and still find nothing.
  if (result != CUDA_SUCCESS || address == nullptr) {
    throw ConfigError(fmt::format("the CUDA driver lacks {} at version {}", name, version));
  }
  return address;
}

std::string Driver::Describe(CUresult result) const {
  const char* name = nullptr;
  if (call_cuGetErrorName(result, &name) != CUDA_SUCCESS || name == nullptr) name = "CUDA error";
  return fmt::format("{} ({})", name, static_cast<int>(result));
}

}  // namespace tensorferry::device
