#pragma once

#include <cstdint>

#include "tensorferry/tensor.h"

namespace tensorferry::gateway {

// Calls `visit` with a value of the C++ type that `dtype` has. False if JSON cannot hold that dtype
// as numbers or bools, which the protocol says of 16-bit floats.
bool VisitElementType(DType dtype, const auto& visit) {
  const auto is = [&](DType one, auto value) {
    if (dtype == one) visit(value);
    return dtype == one;
  };
  return is(kBool, bool{}) || is(kInt8, std::int8_t{}) || is(kInt16, std::int16_t{}) ||
         is(kInt32, std::int32_t{}) || is(kInt64, std::int64_t{}) || is(kUInt8, std::uint8_t{}) ||
         is(kUInt16, std::uint16_t{}) || is(kUInt32, std::uint32_t{}) ||
         is(kUInt64, std::uint64_t{}) || is(kFloat32, float{}) || is(kFloat64, double{});
}

}  // namespace tensorferry::gateway
