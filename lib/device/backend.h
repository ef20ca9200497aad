#pragma once

#include <memory>
#include <vector>

#include "device/transfer.h"
#include "memory/pinning/registrar.h"

// What cuda/ provides. In a build without it, each throws ConfigError.
namespace tensorferry::device {

// Registers memory for every device, through the primary context of device `ordinal`. Throws
// ConfigError without a driver or that device.
std::unique_ptr<memory::Registrar> MakeCudaRegistrar(int ordinal);

// Makes no context. Throws ConfigError without a driver.
int CountCudaDevices();

std::unique_ptr<Transfer> PlanCudaTransfer(Direction direction, std::vector<Move> moves,
                                           StreamOrder later);

}  // namespace tensorferry::device
