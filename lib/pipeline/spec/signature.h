#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/tensor.h"

namespace tensorferry::pipeline {

// By its name here ("bfloat16") or in the Open Inference Protocol ("BF16"). Throws ConfigError.
DType ParseDType(std::string_view name);
// Convert from and to that protocol's names. They return nothing for a dtype that it lacks.
std::optional<DType> FromInferenceName(std::string_view name);
std::string_view InferenceName(DType dtype);

struct TensorSpec {
  std::string name;
  DType dtype;
  std::optional<std::vector<std::int64_t>> shape;  // -1 is any extent.
  bool optional = false;
};

// The tensors that go into a pipeline, or come out. If none is declared, any tensor fits.
struct Signature {
  // Returns what is wrong with a tensor, or nothing if it fits. `role` is "input" or "output".
  std::optional<std::string> Check(std::string_view role, std::string_view name, DType dtype,
                                   std::span<const std::int64_t> shape) const;

  std::vector<TensorSpec> tensors;
};

}  // namespace tensorferry::pipeline
