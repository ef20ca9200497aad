#pragma once

#include <optional>
#include <string>

#include "pipeline/spec/spec.h"

namespace tensorferry::gateway {

// Each is PEM.
struct TlsFiles {
  std::string key;
  std::string certificate;
  std::string client_ca;  // Empty if clients need no certificate.
};

// Nothing if the gateway has no TLS, and may do without at that host. `port` is for errors, as in
// "gRPC at '0.0.0.0:8001'". Throws ConfigError.
std::optional<TlsFiles> TlsFor(const pipeline::GatewaySpec& spec, const std::string& host_name,
                               const std::string& port);

}  // namespace tensorferry::gateway
