#pragma once

#include <memory>

#include "device/cuda/driver.h"
#include "tensorferry/error.h"

namespace tensorferry::device {

// Makes no context. Throws ConfigError without a driver.
const Driver& LoadedDriver();

// A device's primary context, which is the one that frameworks use. It is kept for the life of the
// process, and its flags are theirs to set.
class Context {
 public:
  // Throws ConfigError without a driver or that device, and DeviceError.
  static const Context& Of(int ordinal);

  const Driver& driver() const { return driver_; }
  int ordinal() const { return ordinal_; }

  // The device that a stream belongs to, within a Scope. A default stream's handle is valid on
  // every device, so for it the answer is this device. Throws DeviceError.
  int OrdinalOf(CUstream stream) const;

  DeviceError Explain(CUresult result, const char* call) const;
  // Throws Explain's error, unless the call succeeded.
  void Check(CUresult result, const char* call) const;

  // Makes the context current on this thread, and keeps the calls made there from breaking a graph
  // capture in another thread. If that fails, so do the calls.
  class Scope {
   public:
    explicit Scope(const Context& context);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const Driver& driver_;
    bool pushed_;
    CUstreamCaptureMode other_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

 private:
  Context(const Driver& driver, int ordinal);

  const Driver& driver_;
  int ordinal_;
  CUcontext context_ = nullptr;
};

// A point in a stream.
using Event = std::shared_ptr<CUevent_st>;

// Marks the present end of `stream`, within a Scope. WaitLimit for it sleeps. Throws DeviceError.
Event RecordEvent(const Context& context, CUstream stream);

}  // namespace tensorferry::device

// Calls the driver, and throws DeviceError if that fails.
#define TF_CUDA_CHECK(context, name, ...) \
  (context).Check((context).driver().call_##name(__VA_ARGS__), #name)
