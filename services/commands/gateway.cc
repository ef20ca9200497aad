#include <cstdlib>

#include "cli/pipeline_file.h"
#include "cli/stop.h"
#include "cli/terminal.h"
#include "gateway/server.h"

namespace tensorferry::cli {
namespace {

void UnderlayGateway(Invocation& invocation) {
  const pipeline::Spec spec = ReadSpec(invocation);
  spec.Apply(spec.gateway.settings, invocation.config);
}

int RunGatewayCommand(const Invocation& invocation) {
  pipeline::Spec spec = ReadSpec(invocation);
  if (invocation.Has("--grpc-listen")) spec.gateway.grpc_listen = invocation.Get("--grpc-listen");
  if (invocation.Has("--http-listen")) spec.gateway.http_listen = invocation.Get("--http-listen");
  Config config = ServiceConfig(invocation, true);
  config.cuda_arena = 0;  // All that it receives goes on from host memory.
  std::erase(config.paths, Path::kGpu);
  std::erase(config.channels, "gpu");
  gateway::RunGateway(std::move(spec),
                      invocation.Has("--name") ? invocation.Get("--name") : "gateway", config,
                      {PrintLine, AwaitStop});
  return EXIT_SUCCESS;
}

Command GatewayCommand() {
  return {.name = "gateway",
          .summary = "Serve the pipelines of a file over gRPC and HTTP",
          .examples = {"tensorferry gateway pipelines.yaml --grpc-listen 127.0.0.1:8001"},
          .parameters = {FileParameter(),
                         GrpcListenParameter(),
                         HttpListenParameter(),
                         {"--name", "NAME", "Its endpoint's name. Default: gateway."},
                         LocalParameter(),
                         CopyParameter()},
          .kind = Kind::kService,
          .underlay = UnderlayGateway,
          .run = RunGatewayCommand};
}

const Registration kGatewayRegistration(GatewayCommand);

}  // namespace
}  // namespace tensorferry::cli
