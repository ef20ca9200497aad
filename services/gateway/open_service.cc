// The Open Inference Protocol, in which a pipeline is a model.

#include <fmt/core.h>

#include "base/text.h"
#include "gateway/open_request.h"
#include "gateway/rpc/services.h"
#include "inference/inference.grpc.pb.h"

namespace tensorferry::gateway {
namespace {

using Context = grpc::CallbackServerContext;
using Reactor = grpc::ServerUnaryReactor;

// ModelInfer. Its one response has the outputs of every message.
class UnaryInference final : public OpenInference {
 public:
  using OpenInference::OpenInference;

 private:
  void Begin() override {
    Admit();
    ReadFirst([this](grpc::ByteBuffer& buffer) { Load(buffer, {}, true, [this] { EndRead(); }); });
  }

  void OnOutput(const Message& message) override {
    for (const Tensor& tensor : request().Select(message)) {
      if (!names_.insert(outputs_.emplace_back(tensor).name()).second ||
          names_.size() > protocol::kMaxTensors) {
        throw Failure(
            Code::kFailedPrecondition,
            fmt::format(
                "the pipeline streams {}, and ModelInfer has one response. Use ModelStreamInfer",
                base::Quote(tensor.name())));
      }
    }
  }

  void OnLastOutput() override {
    request().CheckComplete(pipeline());
    call().Write(request().Respond(std::move(outputs_), std::nullopt));
  }

  std::vector<Tensor> outputs_;
  std::set<std::string_view> names_;
};

// The protocol cannot say that a tensor may have any rank. Any shape would be false, so it is left
// out.
void DescribeTensors(
    const pipeline::Signature& signature,
    google::protobuf::RepeatedPtrField<inference::ModelMetadataResponse::TensorMetadata>& out) {
  for (const pipeline::TensorSpec& tensor : signature.tensors) {
    if (!tensor.shape) continue;
    auto& entry = *out.Add();
    const std::string_view datatype = pipeline::InferenceName(tensor.dtype);
    entry.set_name(base::Printable(tensor.name));
    entry.set_datatype(datatype.empty() ? ToString(tensor.dtype) : std::string(datatype));
    entry.mutable_shape()->Add(tensor.shape->begin(), tensor.shape->end());
  }
}

using Generated = inference::GRPCInferenceService;
using WithTensorMethods = Generated::WithGenericMethod_ModelInfer<
    Generated::WithGenericMethod_ModelStreamInfer<Generated::Service>>;
using WithServerMethods =
    Generated::WithCallbackMethod_ServerLive<Generated::WithCallbackMethod_ServerReady<
        Generated::WithCallbackMethod_ServerMetadata<WithTensorMethods>>>;

class OpenService final : public Generated::WithCallbackMethod_ModelReady<
                              Generated::WithCallbackMethod_ModelMetadata<WithServerMethods>> {
 public:
  explicit OpenService(GatewayState& gateway) : gateway_(gateway) {}

  Reactor* ServerLive(Context* context, const inference::ServerLiveRequest*,
                      inference::ServerLiveResponse* response) override {
    response->set_live(true);
    return Finish(*context, grpc::Status::OK);
  }

  Reactor* ServerReady(Context* context, const inference::ServerReadyRequest*,
                       inference::ServerReadyResponse* response) override {
    response->set_ready(std::ranges::all_of(
        gateway_.spec.pipelines, [this](const auto& one) { return gateway_.IsReady(one); }));
    return Finish(*context, grpc::Status::OK);
  }

  Reactor* ServerMetadata(Context* context, const inference::ServerMetadataRequest*,
                          inference::ServerMetadataResponse* response) override {
    return Answer(*context, [&] {
      response->set_name("tensorferry");
      response->set_version(TENSORFERRY_VERSION);
      response->add_extensions("sequence");
      response->add_extensions("schedule_policy");
    });
  }

  Reactor* ModelReady(Context* context, const inference::ModelReadyRequest* request,
                      inference::ModelReadyResponse* response) override {
    return Answer(*context, [&] {
      const pipeline::PipelineSpec* found = gateway_.spec.FindPipeline(request->name());
      const bool has_version = request->version().empty() || request->version() == kModelVersion;
      response->set_ready(found != nullptr && has_version && gateway_.IsReady(*found));
    });
  }

  Reactor* ModelMetadata(Context* context, const inference::ModelMetadataRequest* request,
                         inference::ModelMetadataResponse* response) override {
    return Answer(*context, [&] {
      const pipeline::PipelineSpec& found = gateway_.Find(request->name());
      CheckModelVersion(request->version());
      response->set_name(found.name);
      response->add_versions(kModelVersion);
      response->set_platform("tensorferry_pipeline");
      DescribeTensors(found.inputs, *response->mutable_inputs());
      DescribeTensors(found.outputs, *response->mutable_outputs());
    });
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
