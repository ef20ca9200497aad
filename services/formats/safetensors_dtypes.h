#pragma once

#include <optional>

#include "formats/safetensors_header.h"
#include "tensorferry/tensor.h"

namespace tensorferry::formats {

// The name, dtype and shape of `entry`. Throws Corrupt if they make no tensor.
TensorRef FromEntry(const HeaderEntry& entry);

// The reverse. std::nullopt if safetensors has no such dtype, or none for this shape.
std::optional<HeaderEntry> ToEntry(const TensorRef& tensor);

}  // namespace tensorferry::formats
