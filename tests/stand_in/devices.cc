// Loading, devices and contexts, and the controls.

#include <cudaTypedefs.h>
#include <unistd.h>

#include <cstdio>
#include <utility>

#include "stand_in/control.h"
#include "stand_in/driver_state.h"

namespace stand_in {
namespace {

void ErrorName(CUresult result, const char** name) {
#define NAMED(error) \
  { CUDA_ERROR_##error, "CUDA_ERROR_" #error }
  static const auto* const names = new std::map<CUresult, const char*>{
      NAMED(INVALID_VALUE),   NAMED(OUT_OF_MEMORY),    NAMED(NOT_INITIALIZED),
      NAMED(NO_DEVICE),       NAMED(INVALID_CONTEXT),  NAMED(INVALID_HANDLE),
      NAMED(ILLEGAL_ADDRESS), NAMED(OPERATING_SYSTEM), NAMED(HOST_MEMORY_ALREADY_REGISTERED),
      NAMED(NOT_SUPPORTED),   NAMED(INVALID_PTX),      NAMED(MISALIGNED_ADDRESS)};
#undef NAMED
  Require(names->contains(result));
  *name = names->at(result);
}

void Init(unsigned flags) {
  const Call call("cuInit", false);
  Require(flags == 0);
  call.state.owner = ::getpid();
}

void DeviceCount(int* count) {
  const Call call("cuDeviceGetCount");
  *count = static_cast<int>(VisibleDevices().size());
}

void DeviceGet(CUdevice* device, int ordinal) {
  const Call call("cuDeviceGet");
  Require(ordinal >= 0 && ordinal < std::ssize(VisibleDevices()), CUDA_ERROR_INVALID_DEVICE);
  *device = ordinal;
}

void DeviceName(char* name, int size, CUdevice) {
  const Call call("cuDeviceGetName");
  std::snprintf(name, size, "a stand-in for tests, whose timings mean nothing");
}

void DeviceUuid(CUuuid* uuid, CUdevice device) {
  const Call call("cuDeviceGetUuid");
  *uuid = {{'g', 'p', 'u', static_cast<char>(VisibleDevices().at(device))}};
}

void DevicePciAddress(char* address, int size, CUdevice device) {
  const Call call("cuDeviceGetPCIBusId");
  std::snprintf(address, size, "FFFF:0%d:00.0", VisibleDevices().at(device));
}

void DeviceAttribute(int* value, CUdevice_attribute asked, CUdevice) {
  const Call call("cuDeviceGetAttribute");
  Require(asked == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
          CUDA_ERROR_NOT_SUPPORTED);
  *value = 1;
}

void CanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  const Call call("cuDeviceCanAccessPeer");
  *can = device != peer && Reaches(device, peer) ? 1 : 0;
}

void Retain(CUcontext* context, CUdevice device) {
  const Call call("cuDevicePrimaryCtxRetain");
  *context = &call.state.contexts.at(device);
  (*context)->retained = true;
}

void Push(CUcontext context) {
  const Call call("cuCtxPushCurrent");
  Require(context != nullptr && context->retained, CUDA_ERROR_INVALID_CONTEXT);
  ContextStack().push_back(context);
}

void Pop(CUcontext* context) {
  const Call call("cuCtxPopCurrent");
  Require(!ContextStack().empty(), CUDA_ERROR_INVALID_CONTEXT);
  *context = ContextStack().back();
  ContextStack().pop_back();
}

void Current(CUcontext* context) {
  const Call call("cuCtxGetCurrent");
  *context = ContextStack().empty() ? nullptr : ContextStack().back();
}

void CurrentDevice(CUdevice* device) {
  const Call call("cuCtxGetDevice");
  Require(!ContextStack().empty(), CUDA_ERROR_INVALID_CONTEXT);
  *device = ContextStack().back()->ordinal;
}

void ExchangeMode(CUstreamCaptureMode* mode) {
  const Call call("cuThreadExchangeStreamCaptureMode");
  std::swap(*mode, CaptureMode());
}

STAND_IN_ENTRY(cuGetErrorName, 6000, ErrorName);
STAND_IN_ENTRY(cuInit, 2000, Init);
STAND_IN_ENTRY(cuDeviceGetCount, 2000, DeviceCount);
STAND_IN_ENTRY(cuDeviceGet, 2000, DeviceGet);
STAND_IN_ENTRY(cuDeviceGetName, 2000, DeviceName);
STAND_IN_ENTRY(cuDeviceGetUuid, 9020, DeviceUuid);
STAND_IN_ENTRY(cuDeviceGetPCIBusId, 4010, DevicePciAddress);
STAND_IN_ENTRY(cuDeviceGetAttribute, 2000, DeviceAttribute);
STAND_IN_ENTRY(cuDeviceCanAccessPeer, 4000, CanAccessPeer);
STAND_IN_ENTRY(cuDevicePrimaryCtxRetain, 7000, Retain);
STAND_IN_ENTRY(cuCtxPushCurrent, 4000, Push);
STAND_IN_ENTRY(cuCtxPopCurrent, 4000, Pop);
STAND_IN_ENTRY(cuCtxGetCurrent, 4000, Current);
STAND_IN_ENTRY(cuCtxGetDevice, 2000, CurrentDevice);
STAND_IN_ENTRY(cuThreadExchangeStreamCaptureMode, 10010, ExchangeMode);

}  // namespace
}  // namespace stand_in

#undef cuGetProcAddress

// At another version a real driver may give another signature. This succeeds and finds nothing,
// which a real one can do too.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] CUresult cuGetProcAddress(const char* name,
                                                                    void** address, int version,
                                                                    cuuint64_t) {
  const auto found = stand_in::Entries().find(name);
  const bool offered = found != stand_in::Entries().end() && found->second.version == version;
  *address = offered ? found->second.address : nullptr;
  return CUDA_SUCCESS;
}

void StandInFail(const char* entry, CUresult result, int skip, int times) {
  stand_in::Driver& driver = stand_in::TheDriver();
  if (!stand_in::Entries().contains(entry)) stand_in::Abort(std::string("no entry ") + entry);
  const tensorferry::base::MutexLock lock(driver.mutex);
  driver.state.failures[entry] = {result, skip, times};
}

void StandInStopFailing() {
  stand_in::Driver& driver = stand_in::TheDriver();
  const tensorferry::base::MutexLock lock(driver.mutex);
  driver.state.failures.clear();
  driver.state.held.clear();
  driver.state.progressed.notify_all();
}

void StandInHold(const char* what, bool held) {
  stand_in::Driver& driver = stand_in::TheDriver();
  const tensorferry::base::MutexLock lock(driver.mutex);
  if (held) driver.state.held.insert(what);
  if (!held) driver.state.held.erase(what);
  driver.state.progressed.notify_all();
}

void StandInBreak(int ordinal) {
  stand_in::Driver& driver = stand_in::TheDriver();
  const tensorferry::base::MutexLock lock(driver.mutex);
  driver.state.contexts.at(ordinal).broken = CUDA_ERROR_ILLEGAL_ADDRESS;
  driver.state.progressed.notify_all();
}

std::int64_t StandInCount(const char* what) {
  stand_in::Driver& driver = stand_in::TheDriver();
  const std::string name = what;
  if (name != "events" && name != "registered bytes" && name != "spins" && name != "held" &&
      name != "shared bytes" && !name.starts_with("range ") &&
      !stand_in::Entries().contains(name)) {
    stand_in::Abort("no count of " + name);
  }
  const tensorferry::base::MutexLock lock(driver.mutex);
  return driver.state.counts[name];
}
