#include "device/nvtx_range.h"

#include <nvtx3/nvToolsExt.h>

#include <mutex>

namespace tensorferry::device {
namespace {

nvtxRangeId_t Start(const char* name) {
  // NVTX's first call rewrites its table of functions, which other threads read with no lock.
  static std::once_flag initialized;
  std::call_once(initialized, [] { nvtxInitialize(nullptr); });
  return nvtxRangeStartA(name);
}

}  // namespace

NvtxRange::NvtxRange(const char* name) : id_(Start(name)) {}

NvtxRange::~NvtxRange() { nvtxRangeEnd(id_); }

}  // namespace tensorferry::device
