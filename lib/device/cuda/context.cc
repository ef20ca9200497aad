#include "device/cuda/context.h"

#include <fmt/core.h>

#include <map>
#include <optional>

#include "base/fork.h"
#include "base/mutex.h"

namespace tensorferry::device {
namespace {

struct Contexts {
  base::Mutex mutex;
  std::optional<Driver> driver TF_GUARDED_BY(mutex);
  std::map<int, Context> by_ordinal TF_GUARDED_BY(mutex);
};

}  // namespace

const Driver& LoadedDriver() {
  auto& all = base::PerProcess<Contexts>();
  const base::MutexLock lock(all.mutex);
  return all.driver ? *all.driver : all.driver.emplace();
}

const Context& Context::Of(int ordinal) {
  auto& all = base::PerProcess<Contexts>();
  base::MutexLock lock(all.mutex);
  if (const auto found = all.by_ordinal.find(ordinal); found != all.by_ordinal.end()) {
    return found->second;
  }
  // Making a context takes a good part of a second, and copies on other devices go on meanwhile.
  lock.unlock();
  const Context made(LoadedDriver(), ordinal);
  lock.lock();
  return all.by_ordinal.emplace(ordinal, made).first->second;
}

Context::Context(const Driver& driver, int ordinal) : driver_(driver), ordinal_(ordinal) {
  int count = 0;
  TF_CUDA_CHECK(*this, cuDeviceGetCount, &count);
  if (ordinal < 0 || ordinal >= count) {
    throw ConfigError(
        fmt::format("there is no CUDA device {}: this process sees {} (check CUDA_VISIBLE_DEVICES)",
                    ordinal, count));
  }
  CUdevice device = 0;
  TF_CUDA_CHECK(*this, cuDeviceGet, &device, ordinal);
  TF_CUDA_CHECK(*this, cuDevicePrimaryCtxRetain, &context_, device);
}

int Context::OrdinalOf(CUstream stream) const {
  if (stream == nullptr) return ordinal_;
  CUcontext owner = nullptr;
  TF_CUDA_CHECK(*this, cuStreamGetCtx, stream, &owner);
  if (owner == context_) return ordinal_;
  CUdevice device = 0;
  TF_CUDA_CHECK(*this, cuCtxPushCurrent, owner);
  const CUresult result = driver_.call_cuCtxGetDevice(&device);
  driver_.call_cuCtxPopCurrent(&owner);
  Check(result, "cuCtxGetDevice");
  return device;
}

DeviceError Context::Explain(CUresult result, const char* call) const {
  return DeviceError(
      fmt::format("{} on CUDA device {} failed with {}", call, ordinal_, driver_.Describe(result)));
}

void Context::Check(CUresult result, const char* call) const {
  if (result != CUDA_SUCCESS) throw Explain(result, call);
}

Context::Scope::Scope(const Context& context)
    : driver_(context.driver_),
      pushed_(driver_.call_cuCtxPushCurrent(context.context_) == CUDA_SUCCESS) {
  if (pushed_) driver_.call_cuThreadExchangeStreamCaptureMode(&other_mode_);
}

Context::Scope::~Scope() {
  if (!pushed_) return;
  driver_.call_cuThreadExchangeStreamCaptureMode(&other_mode_);
  CUcontext popped = nullptr;
  driver_.call_cuCtxPopCurrent(&popped);
}

Event RecordEvent(const Context& context, CUstream stream) {
  CUevent raw = nullptr;
  TF_CUDA_CHECK(context, cuEventCreate, &raw, CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING);
  Event event(raw, [&context](CUevent done) {
    const Context::Scope scope(context);
    context.driver().call_cuEventDestroy(done);
  });
  TF_CUDA_CHECK(context, cuEventRecord, raw, stream);
  return event;
}

}  // namespace tensorferry::device
