#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "tensorferry/strings.h"

namespace tensorferry::internal {

// Each throws InvalidArgument, naming the tensor.

// The shape that the bytes of a kStrings tensor begin with. It leaves `bytes` at the first string.
std::vector<std::int64_t> TakeStringsShape(std::string_view name, std::string_view& bytes);

// Checks strings that each follow their length, and adds them to `values` if that is given.
void ReadStrings(std::string_view name, std::span<const std::int64_t> shape, std::string_view bytes,
                 std::vector<std::string_view>* values);

// What comes before such strings in a kStrings tensor.
std::string StringsHeader(std::span<const std::int64_t> shape);

}  // namespace tensorferry::internal
