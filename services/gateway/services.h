#pragma once

#include <grpcpp/server_builder.h>

#include <memory>

#include "gateway/acceptor.h"

namespace tensorferry::gateway {

// A gRPC service, and those of its methods that carry tensors. It must outlive the server.
struct RpcService {
  std::unique_ptr<grpc::Service> service;
  RawMethod raw_method;
};

// tensorferry.gateway.v1.GatewayService
RpcService AddChunkedService(grpc::ServerBuilder& builder);
// inference.GRPCInferenceService. It also answers calls of methods that no service has.
RpcService AddOpenInferenceService(grpc::ServerBuilder& builder, GatewayState& gateway);

}  // namespace tensorferry::gateway
