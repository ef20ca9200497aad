#include "pipeline/python.h"

#include <fmt/core.h>

#include <cstdlib>

#include "config/settings.h"

namespace tensorferry::pipeline {

std::vector<std::string> PythonCommand(std::string_view module) {
  const char* const python = std::getenv(config::kPythonVariable);  // NOLINT(concurrency-mt-unsafe)
  // `python -m` would look in the working directory first, even for the standard library's modules.
  return {
      python != nullptr && *python != '\0' ? python : "python3", "-c",
      fmt::format(
          "import sys; sys.path[:] = filter(None, sys.path); from {} import main; sys.exit(main())",
          module)};
}

}  // namespace tensorferry::pipeline
