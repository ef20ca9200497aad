#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tensorferry::pipeline {

// The command line that runs `main` of one of the Python package's modules.
std::vector<std::string> PythonCommand(std::string_view module);

}  // namespace tensorferry::pipeline
