#pragma once

#include <cstdint>
#include <string_view>

#include "formats/contents.h"

// What the parsers check alike. Each function throws Corrupt.
namespace tensorferry::formats {

// Removes `count` bytes from the front of `rest`. `what` names them, in case the file ends first.
Bytes Take(Bytes& rest, std::uint64_t count, std::string_view what);

// The same for a little-endian number of at most 8 bytes.
std::uint64_t TakeNumber(Bytes& rest, std::size_t width, std::string_view what);

// Adds a dimension to `shape`, if a message can have it.
void AddExtent(std::vector<std::int64_t>& shape, std::uint64_t extent, std::string_view tensor);

// The size of `tensor`, unless that overflows.
std::uint64_t CheckedSize(const TensorRef& tensor);

}  // namespace tensorferry::formats
