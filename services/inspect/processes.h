#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "pipeline/spec/spec.h"
#include "tensorferry/config.h"

namespace tensorferry::inspect {

// A process that `doctor` is asked about.
struct PipelineProcess {
  enum class State : std::uint8_t { kToStart, kRunning, kElsewhere };

  std::string name;
  Config config;
  bool shares_node = false;  // It runs on one node with the others that have this set.
  State state = State::kToStart;
};

// The gateway of a pipeline file, and then its replicas. Once some of them run on this node, those
// that the file does not tie to it are taken to run elsewhere. `resolve` lays the environment and
// the flags over the file's settings.
std::vector<PipelineProcess> ProcessesOf(const pipeline::Spec& spec,
                                         const std::function<Config(const Config&)>& resolve);

}  // namespace tensorferry::inspect
