#include "diagnostics/common/echo.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <grpcpp/grpcpp.h>
#include <unistd.h>

#include "base/text.h"
#include "cli/settings.h"
#include "cli/system.h"
#include "inference/inference.grpc.pb.h"
#include "protocol/limits.h"
#include "tensorferry/gateway/v1/gateway.grpc.pb.h"

namespace tensorferry::diagnostics {
namespace {

namespace v1 = gateway::v1;

using OpenStub = inference::GRPCInferenceService::Stub;

constexpr auto kCallTimeout = std::chrono::minutes(2);

struct Echoed {
  grpc::Status status;
  bool same = false;
  Duration time{};
};

inference::ModelInferRequest OpenEchoRequest(std::string_view bytes) {
  inference::ModelInferRequest request;
  request.set_model_name("echo");
  auto& input = *request.add_inputs();
  input.set_name("x");
  input.set_datatype("UINT8");
  input.add_shape(std::ssize(bytes));
  request.add_raw_input_contents(bytes.data(), bytes.size());
  return request;
}

bool Holds(const inference::ModelInferResponse& response, std::string_view bytes) {
  return response.raw_output_contents_size() == 1 && response.raw_output_contents(0) == bytes;
}

Echoed EchoUnary(OpenStub& stub, grpc::ClientContext& context, std::string_view bytes) {
  const inference::ModelInferRequest request = OpenEchoRequest(bytes);
  inference::ModelInferResponse response;
  const base::Time start = base::Clock::now();
  const grpc::Status status = stub.ModelInfer(&context, request, &response);
  const Duration time = base::Clock::now() - start;
  return {status, Holds(response, bytes), time};
}

Echoed EchoOpenStream(OpenStub& stub, grpc::ClientContext& context, std::string_view bytes) {
  const inference::ModelInferRequest request = OpenEchoRequest(bytes);
  inference::ModelStreamInferResponse response;
  const base::Time start = base::Clock::now();
  const auto call = stub.ModelStreamInfer(&context);
  call->WriteLast(request, {});
  call->Read(&response);
  grpc::Status status = call->Finish();
  if (const std::string& error = response.error_message(); !error.empty()) {
    status = {error.starts_with("RESOURCE_EXHAUSTED") ? grpc::RESOURCE_EXHAUSTED : grpc::UNKNOWN,
              error};
  }
  const Duration time = base::Clock::now() - start;
  return {status, Holds(response.infer_response(), bytes), time};
}

Echoed EchoChunks(v1::GatewayService::Stub& stub, grpc::ClientContext& context,
                  std::string_view bytes) {
  v1::InferRequest request;
  request.set_pipeline("echo");
  v1::Tensor& tensor = *request.mutable_header()->add_tensors();
  tensor.set_name("x");
  tensor.set_dtype_code(kUInt8.code);
  tensor.set_dtype_bits(kUInt8.bits);
  tensor.add_shape(std::ssize(bytes));
  const base::Time start = base::Clock::now();
  const auto call = stub.Infer(&context);
  for (std::size_t at = 0; at < bytes.size(); at += protocol::kChunkBytes, request.Clear()) {
    request.mutable_chunk()->assign(bytes.substr(at, protocol::kChunkBytes));
    if (!call->Write(request)) break;
  }
  call->WritesDone();
  bool same = true;
  for (v1::InferResponse response; call->Read(&response);) {
    same = same && bytes.starts_with(response.chunk());
    if (same) bytes.remove_prefix(response.chunk().size());
  }
  return {call->Finish(), same && bytes.empty(), base::Clock::now() - start};
}

class BareUnary final : public inference::GRPCInferenceService::Service {
  grpc::Status ModelInfer(grpc::ServerContext*, const inference::ModelInferRequest* request,
                          inference::ModelInferResponse* response) override {
    response->mutable_raw_output_contents()->Swap(
        const_cast<inference::ModelInferRequest*>(request)->mutable_raw_input_contents());
    return grpc::Status::OK;
  }
};

class BareChunks final : public v1::GatewayService::Service {
  grpc::Status Infer(
      grpc::ServerContext*,
      grpc::ServerReaderWriter<v1::InferResponse, v1::InferRequest>* stream) override {
    std::deque<v1::InferResponse> responses;
    for (v1::InferRequest request; stream->Read(&request);)
      responses.emplace_back().mutable_chunk()->swap(*request.mutable_chunk());
    for (const v1::InferResponse& response : responses) stream->Write(response);
    return grpc::Status::OK;
  }
};

// shm_dir comes second because it may be full. In a container, spill_dir may be read-only.
const std::string& WritableDirectory(const Config& config) {
  return ::access(config.spill_dir.c_str(), W_OK) == 0 ? config.spill_dir : config.shm_dir;
}

}  // namespace

EchoPipeline::EchoPipeline(const Config& config, const std::string& limits,
                           const std::string& metrics_listen)
    : directory_(WritableDirectory(config)) {
  const std::string path = directory_.path() + "/echo.yaml";
  const std::string text = "gateway: " + limits + R"(
pipelines:
  echo:
    stages: [{name: a, handler: echo}, {name: b, handler: echo}, {name: c, handler: echo}]
)";
  cli::WriteAll(cli::OpenFile(path, O_WRONLY | O_CREAT), std::as_bytes(std::span(text)), path);
  std::vector<std::string> flags = cli::ToFlags(config);
  flags.emplace_back("--metrics-listen=none");
  supervisor_
      .emplace(
          path,
          up::Supervisor::Options{
              flags, {"--grpc-listen=127.0.0.1:0", "--metrics-listen=" + metrics_listen}, true})
      .AwaitReady();
}

struct EchoClient::Stubs {
  std::unique_ptr<OpenStub> open;
  std::unique_ptr<v1::GatewayService::Stub> chunked;
};

EchoClient::EchoClient(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto control =
      grpc::CreateCustomChannel("ipv4:" + address, grpc::InsecureChannelCredentials(), arguments);
  stubs_ = std::make_unique<Stubs>(Stubs{inference::GRPCInferenceService::NewStub(control),
                                         v1::GatewayService::NewStub(control)});
}

EchoClient::~EchoClient() = default;

Duration EchoClient::Echo(Method method, std::string_view bytes) const {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kCallTimeout);
  const Echoed echoed =
      method == Method::kChunks
          ? EchoChunks(*stubs_->chunked, context, bytes)
          : (method == Method::kUnary ? EchoUnary : EchoOpenStream)(*stubs_->open, context, bytes);
  const std::string why = "the gRPC call failed: " + base::Printable(echoed.status.error_message());
  if (echoed.status.error_code() == grpc::RESOURCE_EXHAUSTED) throw Exhausted(why);
  if (!echoed.status.ok()) throw PeerLost(why);
  if (!echoed.same) throw Corrupt("the bytes that came back differ");
  return echoed.time;
}

struct BareEcho::Parts {
  BareUnary unary;
  BareChunks chunks;
  std::unique_ptr<grpc::Server> server;
};

BareEcho::BareEcho() : parts_(std::make_unique<Parts>()) {
  parts_->server = grpc::ServerBuilder()
                       .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_)
                       .SetMaxReceiveMessageSize(-1)
                       .RegisterService(&parts_->unary)
                       .RegisterService(&parts_->chunks)
                       .BuildAndStart();
  if (!parts_->server) throw ConfigError("cannot serve gRPC on loopback");
}

BareEcho::~BareEcho() = default;

}  // namespace tensorferry::diagnostics
