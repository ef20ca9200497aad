#pragma once

#include "cli/command.h"
#include "pipeline/spec/spec.h"

// What the commands that run a pipeline file share.
namespace tensorferry::cli {

Parameter FileParameter();
Parameter LocalParameter();
Parameter CopyParameter();
Parameter GrpcListenParameter();
Parameter HttpListenParameter();

pipeline::Spec ReadSpec(const Invocation& invocation);

// The invocation's settings. With --local they name no port that another process would want too,
// unless `owns_metrics_port`.
Config ServiceConfig(const Invocation& invocation, bool owns_metrics_port);

}  // namespace tensorferry::cli
