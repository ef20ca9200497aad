#pragma once

#include "pipeline/spec/spec.h"
#include "support/sandbox.h"

namespace tensorferry::gateway {

// The pipeline "p" of the stages "a" and "b". Each has one listed replica, of its own name.
inline pipeline::Spec TwoStages() {
  return {
      .stages = {{.name = "a", .replicas = {{"a", "a"}}}, {.name = "b", .replicas = {{"b", "b"}}}},
      .pipelines = {{.name = "p",
                     .stages = {"a", "b"},
                     .intakes = {{}, {}},
                     .graph = pipeline::flow::Graph::Linear(2)}}};
}

inline Config QuietConfig(const testing::Sandbox& sandbox) {
  Config config = sandbox.config();
  config.log_level = LogLevel::kError;
  config.peer_timeout = std::chrono::seconds(1);
  return config;
}

}  // namespace tensorferry::gateway
