#pragma once

#include <memory>

#include "memory/registrar.h"

namespace tensorferry::device {

// Registers memory for every device, through the primary context of device `ordinal`. Throws
// ConfigError without a driver or that device.
std::unique_ptr<memory::Registrar> MakeCudaRegistrar(int ordinal);

}  // namespace tensorferry::device
