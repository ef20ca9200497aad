#include "gateway/server.h"

#include <gmock/gmock.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <fstream>
#include <future>

#include "unit/gateway/fixture.h"

namespace tensorferry::gateway {
namespace {

using ::testing::HasSubstr;

// A gateway that needs a token, on a thread of this process.
class Serving : public ::testing::Test {
 protected:
  struct Reply {
    grpc::Status status;
    std::string bytes;
  };

  Serving() {
    pipeline::Spec spec = TwoStages();
    spec.gateway.grpc_listen = "127.0.0.1:0";
    spec.gateway.token_file = sandbox_.spill.path() + "/token";
    std::ofstream(spec.gateway.token_file) << "secret";
    const Console console{
        .print_line =
            [this](std::string_view line) {
              address_.set_value(std::string(line.substr(kListening.size())));
            },
        .await_stop =
            [this](Duration time) { return stopped_.wait_for(time) == std::future_status::ready; }};
    running_ =
        std::async(std::launch::async, RunGateway, spec, "gateway", QuietConfig(sandbox_), console);
  }

  ~Serving() override { stop_.set_value(); }

  // Makes a call without the token. With no `request` it sends only headers, and leaves its side
  // open.
  Reply CallMethod(const std::string& method, const std::optional<std::string>& request) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    grpc::GenericStub stub(grpc::CreateCustomChannel(
        "ipv4:" + listening_.get(), grpc::InsecureChannelCredentials(), arguments));
    grpc::CompletionQueue queue;
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(30));
    const auto completes = [&] {
      void* tag = nullptr;
      bool succeeded = false;
      return queue.Next(&tag, &succeeded) && succeeded;
    };
    const auto call = stub.PrepareCall(&context, method, &queue);
    call->StartCall(this);
    completes();
    if (request) {
      const grpc::Slice slice(*request);
      call->WriteLast(grpc::ByteBuffer(&slice, 1), {}, this);
      completes();
    }
    Reply reply;
    grpc::ByteBuffer response;
    call->Read(&response, this);
    if (grpc::Slice slice; completes() && response.DumpToSingleSlice(&slice).ok())
      reply.bytes.assign(slice.begin(), slice.end());
    call->Finish(&reply.status, this);
    completes();
    return reply;
  }

  testing::Sandbox sandbox_;
  std::promise<std::string> address_;
  std::shared_future<std::string> listening_ = address_.get_future();
  std::promise<void> stop_;
  std::future<void> stopped_ = stop_.get_future();
  std::future<void> running_;
};

TEST_F(Serving, RefusesACallWithoutWaitingForItsMessage) {
  for (const char* method : {"/inference.GRPCInferenceService/ModelInfer",
                             "/inference.GRPCInferenceService/ModelStreamInfer",
                             "/tensorferry.gateway.v1.GatewayService/Infer"}) {
    EXPECT_EQ(CallMethod(method, std::nullopt).status.error_code(), grpc::UNAUTHENTICATED)
        << method;
  }
}

TEST_F(Serving, AMethodThatNoServiceHasIsUnimplemented) {
  for (const char* method : {"/inference.GRPCInferenceService/LogSettings", "/other/ModelInfer"})
    EXPECT_EQ(CallMethod(method, "").status.error_code(), grpc::UNIMPLEMENTED) << method;
}

TEST_F(Serving, HealthAndReflectionNeedNoToken) {
  const std::string serving = "\x08\x01";
  EXPECT_EQ(CallMethod("/grpc.health.v1.Health/Check", "").bytes, serving);
  const std::string list_services = "\x3a\x01*";
  const Reply reply =
      CallMethod("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", list_services);
  EXPECT_THAT(reply.bytes, HasSubstr("inference.GRPCInferenceService"));
  EXPECT_THAT(reply.bytes, HasSubstr("tensorferry.gateway.v1.GatewayService"));
}

}  // namespace
}  // namespace tensorferry::gateway
