// The Open Inference Protocol, in which a pipeline is a model.

#include <fmt/core.h>

#include "base/text.h"
#include "gateway/open_stream.h"
#include "gateway/services.h"
#include "inference/inference.grpc.pb.h"

namespace tensorferry::gateway {
namespace {

using grpc::ServerContext;
using grpc::Status;

// The one response has the outputs of every message.
void InferOnce(Inference& inference) {
  OpenRequest open(inference);
  open.LoadInputs(inference.ReadFirst(OpenRequest::kBulkField));
  inference.EndRead();
  inference.Send({});
  std::vector<Tensor> outputs;
  std::set<std::string_view> names;
  while (const std::optional<Message> message = inference.Next()) {
    for (const Tensor& tensor : open.Select(*message)) {
      if (!names.insert(outputs.emplace_back(tensor).name()).second ||
          names.size() > protocol::kMaxTensors) {
        throw Failure(
            Code::kFailedPrecondition,
            fmt::format(
                "the pipeline streams {}, and ModelInfer has one response. Use ModelStreamInfer",
                base::Quote(tensor.name())));
      }
    }
  }
  open.CheckComplete();
  inference.Write(open.Respond(std::move(outputs), std::nullopt));
}

void DescribeTensors(
    const pipeline::Signature& signature,
    google::protobuf::RepeatedPtrField<inference::ModelMetadataResponse::TensorMetadata>& out) {
  for (const pipeline::TensorSpec& tensor : signature.tensors) {
    auto& entry = *out.Add();
    const std::string_view datatype = pipeline::InferenceName(tensor.dtype);
    entry.set_name(base::Printable(tensor.name));
    entry.set_datatype(datatype.empty() ? ToString(tensor.dtype) : std::string(datatype));
    for (const std::int64_t extent : tensor.shape.value_or(std::vector<std::int64_t>{-1}))
      entry.add_shape(extent);
  }
}

// Throws Failure if the client may not open a stream.
void ServeStream(GatewayState& gateway, Call& call) {
  gateway.Authenticate(call.context());
  const auto count_out = [](std::atomic<std::uint32_t>* streams) { --*streams; };
  const std::unique_ptr<std::atomic<std::uint32_t>, decltype(count_out)> counted(
      &gateway.open_streams);
  if (const std::uint32_t most = gateway.spec.gateway.max_requests; ++*counted > most) {
    throw Failure(Code::kResourceExhausted,
                  fmt::format("{} streams are open, which is gateway.max_requests", most));
  }
  OpenStream(gateway, call).Serve();
}

using Generated = inference::GRPCInferenceService;

Status ServeGeneric(GatewayState& gateway, Call& call) {
  const std::string prefix = fmt::format("/{}/", Generated::service_full_name());
  const std::string& method = call.context().method();
  if (method == prefix + "ModelInfer") return ServeOne(gateway, call, InferOnce);
  if (method != prefix + "ModelStreamInfer") return {grpc::UNIMPLEMENTED, ""};
  ServeStream(gateway, call);
  return Status::OK;
}

// The two methods that carry tensors go to gRPC's generic service, which treats every call as a
// stream. So even ModelInfer, which is unary, can be refused before its message is read.
class OpenService final : public Generated::WithGenericMethod_ModelInfer<
                              Generated::WithGenericMethod_ModelStreamInfer<Generated::Service>> {
 public:
  explicit OpenService(GatewayState& gateway) : gateway_(gateway) {}

  grpc::AsyncGenericService& generic() { return generic_; }

  Status ServerLive(ServerContext*, const inference::ServerLiveRequest*,
                    inference::ServerLiveResponse* response) override {
    response->set_live(true);
    return Status::OK;
  }

  Status ServerReady(ServerContext*, const inference::ServerReadyRequest*,
                     inference::ServerReadyResponse* response) override {
    response->set_ready(std::ranges::all_of(
        gateway_.spec.pipelines, [this](const auto& one) { return gateway_.IsReady(one); }));
    return Status::OK;
  }

  Status ServerMetadata(ServerContext* context, const inference::ServerMetadataRequest*,
                        inference::ServerMetadataResponse* response) override {
    return Answer(*context, [&] {
      response->set_name("tensorferry");
      response->set_version(TENSORFERRY_VERSION);
    });
  }

  Status ModelReady(ServerContext* context, const inference::ModelReadyRequest* request,
                    inference::ModelReadyResponse* response) override {
    return Answer(*context, [&] {
      const pipeline::PipelineSpec* found = gateway_.spec.FindPipeline(request->name());
      const bool has_version = request->version().empty() || request->version() == kModelVersion;
      response->set_ready(found != nullptr && has_version && gateway_.IsReady(*found));
    });
  }

  Status ModelMetadata(ServerContext* context, const inference::ModelMetadataRequest* request,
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
  Status Answer(const ServerContext& context, const std::function<void()>& work) const {
    try {
      gateway_.Authenticate(context);
      work();
      return Status::OK;
    } catch (const std::exception& error) {
      return ToStatus(Failure::Of(error));
    }
  }

  GatewayState& gateway_;
  grpc::AsyncGenericService generic_;
};

}  // namespace

RpcService AddOpenInferenceService(grpc::ServerBuilder& builder, GatewayState& gateway) {
  auto service = std::make_unique<OpenService>(gateway);
  builder.RegisterService(service.get()).RegisterAsyncGenericService(&service->generic());
  RawMethod generic{std::bind_front(&grpc::AsyncGenericService::RequestCall, &service->generic()),
                    ServeGeneric};
  return {std::move(service), std::move(generic)};
}

}  // namespace tensorferry::gateway
