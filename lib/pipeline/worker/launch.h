#pragma once

#include <span>
#include <string>
#include <vector>

#include "pipeline/spec/spec.h"

namespace tensorferry::pipeline {

// All that a worker starts from. `tensorferry worker` passes it on to a stage's own program.
struct Launch {
  // FILE SOURCE STAGE NAME REPLICA KEY=VALUE... Throws ConfigError.
  static Launch FromArguments(std::span<const std::string> arguments);
  std::vector<std::string> ToArguments() const;

  Spec spec;
  StageSpec stage;
  std::string name;
  std::uint32_t replica = 0;  // Its index in the stage's list.
  Config config;
};

// WorkerMain, but it throws.
void RunWorker(const Launch& launch, const HandlerFactory& make);

}  // namespace tensorferry::pipeline
