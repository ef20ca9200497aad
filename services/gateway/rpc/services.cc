#include "gateway/rpc/services.h"

#include <fmt/core.h>

#include "gateway/models.h"
#include "gateway/rpc/grpc_call.h"
#include "inference/inference.grpc.pb.h"
#include "tensorferry/gateway/v1/gateway.grpc.pb.h"

namespace tensorferry::gateway {

namespace {

using Serve = std::function<void(GatewayState&, const std::shared_ptr<Call>&)>;

GrpcCall* StartCall(GatewayState& gateway, grpc::CallbackServerContext& context,
                    const Serve& serve) {
  const auto call =
      std::make_shared<GrpcCall>(context, gateway.calls, gateway.spec.gateway.stall_timeout);
  gateway.calls.Add(call);
  call->Post([&gateway, call, serve] { serve(gateway, call); });
  return call.get();
}

class ChunkedService final
    : public v1::GatewayService::WithRawCallbackMethod_Infer<v1::GatewayService::Service> {
 public:
  explicit ChunkedService(GatewayState& gateway) : gateway_(gateway) {}

  grpc::ServerGenericBidiReactor* Infer(grpc::CallbackServerContext* context) override {
    return StartCall(gateway_, *context, ServeInfer);
  }

 private:
  GatewayState& gateway_;
};

}  // namespace

Services::Services(grpc::ServerBuilder& builder, GatewayState& gateway)
    : gateway_(gateway),
      chunked_(std::make_unique<ChunkedService>(gateway)),
      open_(MakeOpenInferenceService(gateway)) {
  builder.RegisterService(chunked_.get())
      .RegisterService(open_.get())
      .RegisterCallbackGenericService(this);
}

std::vector<std::string> Services::Names() {
  return {v1::GatewayService::service_full_name(),
          inference::GRPCInferenceService::service_full_name()};
}

grpc::ServerGenericBidiReactor* Services::CreateReactor(
    grpc::GenericCallbackServerContext* context) {
  const std::string prefix =
      fmt::format("/{}/", inference::GRPCInferenceService::service_full_name());
  if (context->method() == prefix + "ModelInfer")
    return StartCall(gateway_, *context, ServeModelInfer);
  if (context->method() == prefix + "ModelStreamInfer")
    return StartCall(gateway_, *context, ServeModelStreamInfer);
  return StartCall(gateway_, *context,
                   [method = context->method()](GatewayState&, const std::shared_ptr<Call>& call) {
                     call->Abort(NotOffered(method));
                   });
}

}  // namespace tensorferry::gateway
