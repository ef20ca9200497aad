#pragma once

#include <memory>
#include <span>

#include "endpoint/engine.h"

namespace tensorferry::internal {

// Endpoint::Send. The engine's lock guards `turns`.
std::shared_ptr<DeliveryState> Send(Engine& engine, std::span<const Target> to, TensorList tensors,
                                    const SendOptions& options);

}  // namespace tensorferry::internal
