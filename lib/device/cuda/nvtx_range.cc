#include "device/nvtx_range.h"

#include <nvtx3/nvToolsExt.h>

namespace tensorferry::device {

NvtxRange::NvtxRange(const char* name) : id_(nvtxRangeStartA(name)) {}

NvtxRange::~NvtxRange() { nvtxRangeEnd(id_); }

}  // namespace tensorferry::device
