#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>

// The entries that the library uses, each with the version of its signature. Asking at the
// Toolkit's own version would give other signatures as the Toolkit moves on.
#define TF_CUDA_ENTRIES(ENTRY)                    \
  ENTRY(cuGetErrorName, 6000)                     \
  ENTRY(cuInit, 2000)                             \
  ENTRY(cuDeviceGet, 2000)                        \
  ENTRY(cuDeviceGetCount, 2000)                   \
  ENTRY(cuDeviceGetName, 2000)                    \
  ENTRY(cuDeviceGetUuid, 9020)                    \
  ENTRY(cuDeviceGetPCIBusId, 4010)                \
  ENTRY(cuDeviceGetAttribute, 2000)               \
  ENTRY(cuDeviceCanAccessPeer, 4000)              \
  ENTRY(cuDevicePrimaryCtxRetain, 7000)           \
  ENTRY(cuCtxPushCurrent, 4000)                   \
  ENTRY(cuCtxPopCurrent, 4000)                    \
  ENTRY(cuCtxGetDevice, 2000)                     \
  ENTRY(cuCtxGetStreamPriorityRange, 5050)        \
  ENTRY(cuThreadExchangeStreamCaptureMode, 10010) \
  ENTRY(cuPointerGetAttributes, 7000)             \
  ENTRY(cuMemAlloc, 3020)                         \
  ENTRY(cuMemHostAlloc, 2020)                     \
  ENTRY(cuMemHostRegister, 6050)                  \
  ENTRY(cuMemHostUnregister, 4000)                \
  ENTRY(cuMemGetAllocationGranularity, 10020)     \
  ENTRY(cuMemCreate, 10020)                       \
  ENTRY(cuMemRelease, 10020)                      \
  ENTRY(cuMemExportToShareableHandle, 10020)      \
  ENTRY(cuMemImportFromShareableHandle, 10020)    \
  ENTRY(cuMemAddressReserve, 10020)               \
  ENTRY(cuMemAddressFree, 10020)                  \
  ENTRY(cuMemMap, 10020)                          \
  ENTRY(cuMemUnmap, 10020)                        \
  ENTRY(cuMemSetAccess, 10020)                    \
  ENTRY(cuMemcpyDtoDAsync, 3020)                  \
  ENTRY(cuMemcpyHtoDAsync, 3020)                  \
  ENTRY(cuMemcpyDtoHAsync, 3020)                  \
  ENTRY(cuStreamCreateWithPriority, 5050)         \
  ENTRY(cuStreamGetCtx, 9020)                     \
  ENTRY(cuStreamIsCapturing, 10000)               \
  ENTRY(cuStreamWaitEvent, 3020)                  \
  ENTRY(cuStreamSynchronize, 2000)                \
  ENTRY(cuEventCreate, 2000)                      \
  ENTRY(cuEventRecord, 2000)                      \
  ENTRY(cuEventQuery, 2000)                       \
  ENTRY(cuEventSynchronize, 2000)                 \
  ENTRY(cuEventDestroy, 4000)                     \
  ENTRY(cuModuleLoadData, 2000)                   \
  ENTRY(cuModuleGetFunction, 2000)                \
  ENTRY(cuLaunchKernel, 4000)

// Any other entry of `driver`, for benchmarks and tests.
#define TF_CUDA_ENTRY(driver, name, version) \
  reinterpret_cast<PFN_##name##_v##version>((driver).Find(#name, version))

namespace tensorferry::device {

// The CUDA driver API, loaded at run time so that one binary runs with or without a GPU.
class Driver {
 public:
  // Loads and initialises the driver, which is never unloaded. Throws ConfigError with the cause.
  Driver();

  // Throws ConfigError if the driver lacks it.
  void* Find(const char* name, int version) const;

  // "CUDA_ERROR_OUT_OF_MEMORY (2)"
  std::string Describe(CUresult result) const;

  // cuda.h renames many entries by macro, so these are call_cuInit and so on.
#define TF_DECLARE_ENTRY(name, version) PFN_##name##_v##version call_##name = nullptr;
  TF_CUDA_ENTRIES(TF_DECLARE_ENTRY)
#undef TF_DECLARE_ENTRY

 private:
  PFN_cuGetProcAddress_v11030 get_proc_address_ = nullptr;
};

}  // namespace tensorferry::device
