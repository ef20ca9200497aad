#pragma once

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server_builder.h>

#include <memory>
#include <vector>

#include "gateway/state.h"

namespace tensorferry::gateway {

// The gateway's gRPC services. It must outlive the server.
//
// The Open Inference Protocol's methods that carry tensors go to gRPC's generic service, which
// treats every call as a stream of unparsed messages. So even ModelInfer, which is unary, can be
// refused before it is read.
class Services final : private grpc::CallbackGenericService {
 public:
  Services(grpc::ServerBuilder& builder, GatewayState& gateway);

  // Their full names.
  static std::vector<std::string> Names();

 private:
  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override;

  GatewayState& gateway_;
  const std::unique_ptr<grpc::Service> chunked_;
  const std::unique_ptr<grpc::Service> open_;
};

// Each of these is the first task of its call.
void ServeInfer(GatewayState& gateway, const std::shared_ptr<Call>& call);
void ServeModelInfer(GatewayState& gateway, const std::shared_ptr<Call>& call);
void ServeModelStreamInfer(GatewayState& gateway, const std::shared_ptr<Call>& call);

// The other methods of inference.GRPCInferenceService.
std::unique_ptr<grpc::Service> MakeOpenInferenceService(GatewayState& gateway);

}  // namespace tensorferry::gateway
