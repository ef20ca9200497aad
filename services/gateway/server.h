#pragma once

#include <string>

#include "pipeline/spec.h"

namespace tensorferry::gateway {

// What a gateway prints on standard output: this and its address, and later kReady.
inline constexpr std::string_view kListening = "gRPC is at ";
inline constexpr std::string_view kReady = "every pipeline is ready";

// Throws ConfigError for what would stop one from starting on any machine.
void CheckGateway(const pipeline::GatewaySpec& spec);

// Serves until SIGINT or SIGTERM, and then drains. Throws ConfigError.
void RunGateway(pipeline::Spec spec, const std::string& name, const Config& config);

}  // namespace tensorferry::gateway
