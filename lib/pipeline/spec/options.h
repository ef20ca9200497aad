#pragma once

#include <string>

#include "pipeline/spec/fields.h"
#include "tensorferry/stage.h"

// A stage's `options`, in the form that its handler gets. A value that could be meant in two ways
// is a ConfigError. docs/pipelines.md has the rules.
namespace tensorferry::pipeline {

// Single values as they are written, and the rest as JSON.
StageOptions ProgramOptions(const Field& options);

// JSON as Python reads it, with Infinity and NaN. Since keys need not be text, each key is JSON
// itself: {"0": "cat", "\"name\"": "dog"}.
std::string PythonOptions(const Field& options);

}  // namespace tensorferry::pipeline
