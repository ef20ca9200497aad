#pragma once

#include <string>
#include <vector>

#include "cli/command.h"
#include "tensorferry/endpoint.h"

namespace tensorferry::cli {

inline constexpr const char* kConfigFlag = "--config";

Config Defaults(Kind kind);

// Fills in `invocation.config` from the file, the variables and the flags. Throws ConfigError.
void ResolveSettings(const Command& command, Invocation& invocation);

// Flags that give another process exactly `config`.
std::vector<std::string> ToFlags(const Config& config);

// Starts a service's endpoint. If the default metrics port is busy, it takes the next free one.
Endpoint StartService(const std::string& name, const Invocation& invocation);

}  // namespace tensorferry::cli
