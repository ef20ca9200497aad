#pragma once

#include <string>

#include "gateway/admission.h"
#include "gateway/call.h"
#include "gateway/dispatcher.h"

namespace tensorferry::gateway {

// What the calls of one gateway share.
struct GatewayState {
  GatewayState(pipeline::Spec file, const std::string& name, const Config& config);

  bool IsReady(const pipeline::PipelineSpec& one) const {
    return !admission.closed() && dispatcher.IsReady(one);
  }
  // Each throws Failure.
  void Authenticate(const grpc::ServerContext& context) const;
  const pipeline::PipelineSpec& Find(const std::string& name) const;

  const pipeline::Spec spec;
  const std::string token;
  pipeline::Service service;
  Admission admission{spec.gateway, service.recorder()};
  Watchdog watchdog;
  std::atomic<std::uint32_t> open_streams{0};  // Of ModelStreamInfer.
  Dispatcher dispatcher{spec, service};
};

// Reads the file at `path`, which the gateway's key `key` named. Throws ConfigError.
std::string ReadSecret(std::string_view key, const std::string& path);
// Reads token_file. An empty path gives an empty token.
std::string ReadToken(const std::string& path);

}  // namespace tensorferry::gateway
