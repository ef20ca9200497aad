#pragma once

#include <optional>

#include "cli/command.h"

namespace tensorferry::cli {

struct CommandLine {
  Command command;
  Invocation invocation;
};

// std::nullopt when it has printed the help or the version. Throws UsageError or ConfigError.
std::optional<CommandLine> ParseCommandLine(int argc, const char* const* argv);

}  // namespace tensorferry::cli
