#pragma once

#include "inspect/checks.h"

// The checks of GPUs and RDMA devices.
namespace tensorferry::inspect {

Finding CheckGpu(const Config& config);
Finding CheckGpuChannel(const Config& config);
Finding CheckRdma(const Config& config);

}  // namespace tensorferry::inspect
