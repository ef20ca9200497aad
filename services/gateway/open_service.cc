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
  open.Stage(inference.ReadFirst(OpenRequest::kBulkField));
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

class OpenService final
    : public RawService<inference::GRPCInferenceService, inference::ModelInferRequest> {
 public:
  explicit OpenService(Core& core) : core_(core) {
    ServeRaw("ModelInfer", [&core](ServerContext& context, RawStream& stream) {
      return ServeOne(core, context, stream, InferOnce);
    });
    ServeRaw("ModelStreamInfer", [this](ServerContext& context, RawStream& stream) {
      return Answer(context, [&] { ServeStream(context, stream); });
    });
  }

  Status ServerLive(ServerContext*, const inference::ServerLiveRequest*,
                    inference::ServerLiveResponse* response) override {
    response->set_live(true);
    return Status::OK;
  }

  Status ServerReady(ServerContext*, const inference::ServerReadyRequest*,
                     inference::ServerReadyResponse* response) override {
    response->set_ready(std::ranges::all_of(
        core_.spec.pipelines, [this](const auto& one) { return core_.IsReady(one); }));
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
      const pipeline::PipelineSpec* found = core_.spec.FindPipeline(request->name());
      const bool has_version = request->version().empty() || request->version() == kModelVersion;
      response->set_ready(found != nullptr && has_version && core_.IsReady(*found));
    });
  }

  Status ModelMetadata(ServerContext* context, const inference::ModelMetadataRequest* request,
                       inference::ModelMetadataResponse* response) override {
    return Answer(*context, [&] {
      const pipeline::PipelineSpec& found = core_.Find(request->name());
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
      core_.Authenticate(context);
      work();
      return Status::OK;
    } catch (const std::exception& error) {
      return ToStatus(Failure::Of(error));
    }
  }

  void ServeStream(ServerContext& context, RawStream& stream) {
    const std::shared_ptr<void> counted(nullptr, [this](void*) { --core_.open_streams; });
    if (const std::uint32_t most = core_.spec.gateway.max_requests; ++core_.open_streams > most) {
      throw Failure(Code::kResourceExhausted,
                    fmt::format("{} streams are open, which is gateway.max_requests", most));
    }
    Call call(core_.watchdog, context, stream);
    OpenStream(core_, call).Serve();
  }

  Core& core_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeOpenInferenceService(Core& core) {
  return std::make_unique<OpenService>(core);
}

}  // namespace tensorferry::gateway
