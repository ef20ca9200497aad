// The Open Inference Protocol over gRPC, in which a pipeline is a model.

#include "gateway/models.h"
#include "gateway/open_inference.h"
#include "gateway/rpc/grpc_call.h"
#include "gateway/rpc/services.h"
#include "inference/inference.grpc.pb.h"

namespace tensorferry::gateway {
namespace {

using Context = grpc::CallbackServerContext;
using Reactor = grpc::ServerUnaryReactor;

using Generated = inference::GRPCInferenceService;
using WithTensorMethods = Generated::WithGenericMethod_ModelInfer<
    Generated::WithGenericMethod_ModelStreamInfer<Generated::Service>>;
using WithServerMethods =
    Generated::WithCallbackMethod_ServerLive<Generated::WithCallbackMethod_ServerReady<
        Generated::WithCallbackMethod_ServerMetadata<WithTensorMethods>>>;
using WithModelMethods = Generated::WithCallbackMethod_ModelReady<
    Generated::WithCallbackMethod_ModelMetadata<WithServerMethods>>;
using WithExtensions =
    Generated::WithCallbackMethod_ModelConfig<Generated::WithCallbackMethod_ModelStatistics<
        Generated::WithCallbackMethod_RepositoryIndex<WithModelMethods>>>;

class OpenService final : public WithExtensions {
 public:
  explicit OpenService(GatewayState& gateway) : gateway_(gateway) {}

  Reactor* ServerLive(Context* context, const inference::ServerLiveRequest*,
                      inference::ServerLiveResponse* response) override {
    response->set_live(true);
    return Finish(*context, grpc::Status::OK);
  }

  Reactor* ServerReady(Context* context, const inference::ServerReadyRequest*,
                       inference::ServerReadyResponse* response) override {
    response->set_ready(IsServerReady(gateway_));
    return Finish(*context, grpc::Status::OK);
  }

  Reactor* ServerMetadata(Context* context, const inference::ServerMetadataRequest*,
                          inference::ServerMetadataResponse* response) override {
    return Answer(*context, [&] { *response = ServerMetadataOf(); });
  }

  Reactor* ModelReady(Context* context, const inference::ModelReadyRequest* request,
                      inference::ModelReadyResponse* response) override {
    return Answer(*context, [&] {
      response->set_ready(IsModelReady(gateway_, request->name(), request->version()));
    });
  }

  Reactor* ModelMetadata(Context* context, const inference::ModelMetadataRequest* request,
                         inference::ModelMetadataResponse* response) override {
    return Answer(*context, [&] {
      *response = ModelMetadataOf(gateway_, request->name(), request->version());
    });
  }

  Reactor* ModelConfig(Context* context, const inference::ModelConfigRequest* request,
                       inference::ModelConfigResponse* response) override {
    return Answer(*context, [&] {
      *response->mutable_config() = ModelConfigOf(gateway_, request->name(), request->version());
    });
  }

  Reactor* ModelStatistics(Context* context, const inference::ModelStatisticsRequest* request,
                           inference::ModelStatisticsResponse* response) override {
    return Answer(*context, [&] {
      *response = ModelStatisticsOf(gateway_, request->name(), request->version());
    });
  }

  Reactor* RepositoryIndex(Context* context, const inference::RepositoryIndexRequest* request,
                           inference::RepositoryIndexResponse* response) override {
    return Answer(*context, [&] { *response = RepositoryIndexOf(gateway_, request->ready()); });
  }

 private:
  static Reactor* Finish(Context& context, const grpc::Status& status) {
    Reactor* const reactor = context.DefaultReactor();
    reactor->Finish(status);
    return reactor;
  }

  Reactor* Answer(Context& context, const std::function<void()>& work) const {
    try {
      gateway_.Authenticate(HeaderOf(context, "authorization"));
      work();
    } catch (const std::exception& error) {
      return Finish(context, ToStatus(Failure::Of(error)));
    }
    return Finish(context, grpc::Status::OK);
  }

  GatewayState& gateway_;
};

}  // namespace

void ServeModelInfer(GatewayState& gateway, const std::shared_ptr<Call>& call) {
  std::make_shared<UnaryInference>(gateway, call)->Run();
}

std::unique_ptr<grpc::Service> MakeOpenInferenceService(GatewayState& gateway) {
  return std::make_unique<OpenService>(gateway);
}

}  // namespace tensorferry::gateway
