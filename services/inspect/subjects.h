#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "pipeline/spec.h"
#include "tensorferry/config.h"

namespace tensorferry::inspect {

// A process that `doctor` is asked about.
struct Subject {
  enum class State : std::uint8_t { kToStart, kRunning, kElsewhere };

  std::string name;
  Config config;
  bool shares_node = false;  // With the others that do.
  State state = State::kToStart;
};

// The gateway of a pipeline file, and then its replicas. Once some of them run on this node, those
// that the file does not tie to it are taken to run elsewhere. `resolve` lays the environment and
// the flags over the file's settings.
std::vector<Subject> SubjectsOf(const pipeline::Spec& spec,
                                const std::function<Config(const Config&)>& resolve);

}  // namespace tensorferry::inspect
