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

std::unique_ptr<Transfer> PlanCudaTransfer(Direction direction, std::vector<Move> moves,
                                           StreamOrder later);

// Managed memory is on no one device. This is that of the stream, or for a default stream that on
// which the memory was allocated.
int DeviceForManaged(const void* data, void* stream);

// The event behind MarkStream.
std::shared_ptr<void> MarkCudaStream(const Device& device);

}  // namespace tensorferry::device
