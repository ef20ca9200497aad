#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorferry/error.h"
#include "tensorferry/tensor.h"

namespace tensorferry::formats {

using Bytes = std::span<const std::byte>;

// What a file holds, as one message. Every tensor is dense, row-major and little-endian, but may be
// unaligned. One without an `owner` points into the bytes that were parsed.
struct Contents {
  std::vector<TensorRef> tensors;
  std::string meta;
};

inline Bytes BytesOf(const TensorRef& tensor) {
  return {static_cast<const std::byte*>(tensor.data), ByteSize(tensor.dtype, tensor.shape)};
}

inline Bytes BytesOf(std::string_view text) { return std::as_bytes(std::span(text)); }

inline std::string_view TextOf(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// How every parser here turns a file down. The caller knows the file's name, and adds it.
template <typename... Args>
[[noreturn]] void Refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw Corrupt(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace tensorferry::formats
