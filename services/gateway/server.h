#pragma once

#include <functional>
#include <string>

#include "pipeline/spec/spec.h"

namespace tensorferry::gateway {

// A gateway prints kListening and its address, and later kReady.
inline constexpr std::string_view kListening = "gRPC is at ";
inline constexpr std::string_view kReady = "every pipeline is ready";

// Throws ConfigError if these keys would stop a gateway from starting on any machine.
void CheckGateway(const pipeline::GatewaySpec& spec);

// What a gateway needs from the program that runs it.
struct Console {
  std::function<void(std::string_view)> print_line;
  std::function<bool(Duration)> await_stop;  // Waits at most this long. True if asked to stop.
};

// Serves until it is asked to stop, and then drains. Throws ConfigError.
void RunGateway(pipeline::Spec spec, const std::string& name, const Config& config,
                const Console& console);

}  // namespace tensorferry::gateway
