#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "tensorferry/tensor.h"

namespace tensorferry::formats {

struct NpyHeader {
  DType dtype;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<std::int64_t> shape;
};

// Reads the Python dict literal that describes the array `name`. Throws Corrupt.
NpyHeader ParseNpyHeader(std::string_view text, std::string_view name);

}  // namespace tensorferry::formats
