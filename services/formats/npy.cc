#include "formats/npy.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "formats/checks.h"
#include "formats/npy_header.h"

namespace tensorferry::formats {
namespace {

std::vector<std::byte> ToRowMajor(Bytes data, const std::vector<std::int64_t>& shape,
                                  std::size_t item) {
  std::vector<std::size_t> strides;
  std::size_t stride = item;
  for (const std::int64_t extent : shape) {
    strides.push_back(stride);
    stride *= static_cast<std::size_t>(extent);
  }
  std::vector<std::byte> out(data.size());
  std::vector<std::int64_t> index(shape.size());
  std::size_t from = 0;
  for (std::size_t to = 0; to < out.size(); to += item) {
    std::memcpy(&out[to], &data[from], item);
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      from += strides[axis];
      if (++index[axis] < shape[axis]) break;
      from -= strides[axis] * static_cast<std::size_t>(std::exchange(index[axis], 0));
    }
  }
  return out;
}

void SwapBytes(std::span<std::byte> data, DType dtype) {
  // The two halves of a complex number keep their places.
  const std::size_t width = dtype.bits / (dtype.code == kComplex64.code ? 16U : 8U);
  for (std::size_t at = 0; at < data.size(); at += width) {
    std::reverse(data.data() + at, data.data() + at + width);
  }
}

}  // namespace

Contents ParseNpy(Bytes file, std::string name) {
  if (TextOf(Take(file, kNpyMagic.size(), "the magic string")) != kNpyMagic) {
    Refuse("it is not a .npy file: those start with \\x93NUMPY");
  }
  const std::uint64_t major = TakeNumber(file, 1, "the version");
  const std::uint64_t minor = TakeNumber(file, 1, "the version");
  if (major < 1 || major > 3 || minor != 0) {
    Refuse("its .npy version is {}.{}, and only 1.0, 2.0 and 3.0 are known", major, minor);
  }
  const std::uint64_t length = TakeNumber(file, major == 1 ? 2 : 4, "the header's length");
  const NpyHeader header = ParseNpyHeader(TextOf(Take(file, length, "the header")), name);

  TensorRef tensor{.name = std::move(name), .dtype = header.dtype, .shape = header.shape};
  const Bytes data = Take(file, CheckedSize(tensor), "the array");
  if (!file.empty()) {
    Refuse("{} bytes follow the array; if they are more arrays, save each to its own file",
           file.size());
  }
  tensor.data = data.data();
  if (header.fortran_order || header.big_endian) {
    auto converted = std::make_shared<std::vector<std::byte>>(
        header.fortran_order ? ToRowMajor(data, header.shape, header.dtype.bits / 8U)
                             : std::vector<std::byte>(data.begin(), data.end()));
    if (header.big_endian) SwapBytes(*converted, header.dtype);
    tensor.data = converted->data();
    tensor.owner = std::move(converted);
  }
  return {.tensors = {std::move(tensor)}};
}

}  // namespace tensorferry::formats
