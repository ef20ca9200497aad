#include "cli/pipeline_file.h"

#include "pipeline/ports.h"

namespace tensorferry::cli {

Parameter FileParameter() {
  return {"FILE", "", "The pipeline file. Its settings lie beneath all others.", Arity::kRequired};
}

Parameter LocalParameter() {
  return {"--local", "", "As under `up`: take every replica to be on this node."};
}

Parameter CopyParameter() {
  return {"--copy", "PATH", "As under `up`: read this copy in FILE's place."};
}

Parameter GrpcListenParameter() {
  return {"--grpc-listen", "ADDRESS",
          "HOST:PORT, where port 0 takes a free one. Default: the file's, or 127.0.0.1:8001."};
}

Parameter HttpListenParameter() {
  return {"--http-listen", "ADDRESS", "The same for HTTP. Default: the file's, or none."};
}

pipeline::Spec ReadSpec(const Invocation& invocation) {
  pipeline::Spec spec = pipeline::Spec::Read(
      invocation.Get("FILE"), invocation.Has("--copy") ? invocation.Get("--copy") : "");
  if (invocation.Has("--local")) spec.Localize();
  return spec;
}

Config ServiceConfig(const Invocation& invocation, bool owns_metrics_port) {
  Config config = invocation.config;
  if (!invocation.Has("--local")) return config;
  config.listen.clear();
  config.advertise.clear();
  const bool is_fixed = !config.metrics_listen.empty() && !config.metrics_listen.ends_with(":0");
  if (is_fixed && !owns_metrics_port) config.metrics_listen = pipeline::kAnyMetricsPort;
  return config;
}

}  // namespace tensorferry::cli
