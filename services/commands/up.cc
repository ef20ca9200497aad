#include <cstdlib>

#include "cli/pipeline_file.h"
#include "cli/settings.h"
#include "cli/stop.h"
#include "config/settings.h"
#include "up/supervisor.h"

namespace tensorferry::cli {
namespace {

int RunUp(const Invocation& invocation) {
  up::Supervisor::Options options;
  const auto pass_on = [&](const std::string& flag, std::vector<std::string>& flags) {
    if (!invocation.Has(flag)) return;
    // The parser takes "--flag=" for a flag whose value is yet to come.
    const std::string& value = invocation.Get(flag);
    flags.push_back(value.empty() ? flag : flag + "=" + value);
    if (value.empty()) flags.emplace_back();
  };
  pass_on("--grpc-listen", options.gateway_flags);
  pass_on("--http-listen", options.gateway_flags);
  pass_on(kConfigFlag, options.flags);
  for (const config::Setting& setting : config::Settings())
    pass_on(config::FlagName(setting), options.flags);
  // A handler's print would otherwise show late, or never.
  ::setenv("PYTHONUNBUFFERED", "1", 0);  // NOLINT(concurrency-mt-unsafe): there is one thread.

  up::Supervisor supervisor(invocation.Get("FILE"), options);
  while (!StopRequested()) supervisor.Step();
  supervisor.Stop();
  return EXIT_SUCCESS;
}

Command UpCommand() {
  return {.name = "up",
          .summary = "Run the gateway and every worker of a pipeline file on this machine",
          .examples = {"tensorferry up docs/examples/echo.yaml"},
          .parameters = {FileParameter(), GrpcListenParameter(), HttpListenParameter()},
          .kind = Kind::kService,
          .underlay =
              [](Invocation& invocation) {
                pipeline::Spec::Read(invocation.Get("FILE")).Apply({}, invocation.config);
              },
          .run = RunUp};
}

const Registration kUpRegistration(UpCommand);

}  // namespace
}  // namespace tensorferry::cli
