#include <fmt/core.h>

#include <array>

#include "tensorferry/error.h"
#include "tensorferry/strings.h"
#include "tensorferry/tensor.h"

namespace tensorferry {

std::string ToString(DType dtype) {
  // Indexed by DLPack's code. From float8 on, the name implies the width.
  constexpr std::array<std::string_view, 18> kNames = {"int",
                                                       "uint",
                                                       "float",
                                                       "handle",
                                                       "bfloat",
                                                       "complex",
                                                       "bool",
                                                       "float8_e3m4",
                                                       "float8_e4m3",
                                                       "float8_e4m3b11fnuz",
                                                       "float8_e4m3fn",
                                                       "float8_e4m3fnuz",
                                                       "float8_e5m2",
                                                       "float8_e5m2fnuz",
                                                       "float8_e8m0fnu",
                                                       "float6_e2m3fn",
                                                       "float6_e3m2fn",
                                                       "float4_e2m1fn"};
  if (dtype == kStrings) return "strings";
  if (dtype.code >= kNames.size()) {
    return fmt::format("dtype({}, {}, {})", dtype.code, dtype.bits, dtype.lanes);
  }
  std::string name(kNames[dtype.code]);
  if (dtype.code < kBool.code) name += std::to_string(dtype.bits);
  if (dtype.lanes != 1) name += fmt::format("_x{}", dtype.lanes);
  return name;
}

std::uint64_t ByteSize(DType dtype, std::span<const std::int64_t> shape) {
  if (dtype.bits == 0 || dtype.lanes == 0) throw InvalidArgument("its dtype has no bits");
  // Zero extents are left out of the product, so that no stride of an empty tensor overflows.
  std::int64_t bits = std::int64_t{dtype.bits} * dtype.lanes;
  bool empty = false;
  for (const std::int64_t extent : shape) {
    if (extent < 0) throw InvalidArgument(fmt::format("its shape has the extent {}", extent));
    empty = empty || extent == 0;
    if (extent != 0 && __builtin_mul_overflow(bits, extent, &bits)) {
      throw InvalidArgument("its shape overflows 64 bits");
    }
  }
  return empty ? 0 : (static_cast<std::uint64_t>(bits) + 7) / 8;
}

}  // namespace tensorferry
