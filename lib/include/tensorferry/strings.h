#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/export.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

// An array of byte strings, which is BYTES in the Open Inference Protocol. It travels as a flat
// tensor of this dtype: a 32-bit rank, the 64-bit extents, then each string after its 32-bit
// length, all little-endian.
inline constexpr DType kStrings{128, 8};

struct Strings {
  std::vector<std::int64_t> shape = {};
  std::vector<std::string_view> values = {};  // Row-major.
};

// A tensor that owns a copy. Both throw InvalidArgument unless the strings fill the shape.
TENSORFERRY_API TensorRef EncodeStrings(std::string name, const Strings& strings);
// The values point into the tensor.
TENSORFERRY_API Strings DecodeStrings(const Tensor& tensor);

}  // namespace tensorferry
