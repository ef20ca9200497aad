#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>

namespace tensorferry::device {

// The CUDA driver API, loaded at run time so that one binary runs with or without a GPU. Each entry
// is asked for at the version in its type, since signatures change between versions.
struct Driver {
  // Loads and initialises the driver, which is never unloaded. Throws ConfigError with the cause.
  static Driver Load();

  // "CUDA_ERROR_OUT_OF_MEMORY (2)"
  std::string Describe(CUresult result) const;

  // Throws ConfigError, naming `call`, unless it succeeded.
  void Require(CUresult result, const std::string& call) const;

  PFN_cuGetErrorName_v6000 get_error_name = nullptr;
  PFN_cuInit_v2000 init = nullptr;
  PFN_cuDeviceGet_v2000 device_get = nullptr;
  PFN_cuDevicePrimaryCtxRetain_v7000 primary_context_retain = nullptr;
  PFN_cuCtxPushCurrent_v4000 context_push = nullptr;
  PFN_cuCtxPopCurrent_v4000 context_pop = nullptr;
  PFN_cuThreadExchangeStreamCaptureMode_v10010 exchange_capture_mode = nullptr;
  PFN_cuMemHostRegister_v6050 host_register = nullptr;
  PFN_cuMemHostUnregister_v4000 host_unregister = nullptr;
};

// Makes a context current on this thread for a scope, and keeps the calls made there from breaking
// a graph capture in another thread.
class ContextScope {
 public:
  ContextScope(const Driver& driver, CUcontext context);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

  CUresult result() const { return result_; }

 private:
  const Driver& driver_;
  CUresult result_;
  CUstreamCaptureMode other_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace tensorferry::device
