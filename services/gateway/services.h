#pragma once

#include <memory>

#include "gateway/core.h"

namespace tensorferry::gateway {

// tensorferry.gateway.v1.GatewayService
std::unique_ptr<grpc::Service> MakeChunkedService(Core& core);
// inference.GRPCInferenceService
std::unique_ptr<grpc::Service> MakeOpenInferenceService(Core& core);

}  // namespace tensorferry::gateway
