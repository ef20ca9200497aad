#pragma once

#include <grpcpp/security/server_credentials.h>

#include <memory>
#include <string>

#include "pipeline/spec/spec.h"

namespace tensorferry::gateway {

// For a gateway that listens at that host. Throws ConfigError.
std::shared_ptr<grpc::ServerCredentials> Credentials(const pipeline::GatewaySpec& spec,
                                                     const std::string& host_name);

}  // namespace tensorferry::gateway
