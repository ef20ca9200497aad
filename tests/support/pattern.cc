#include "support/pattern.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <utility>

namespace tensorferry::testing {
namespace {

// Tests are not optimised, so the pattern is made a block at a time: fixed noise, in which the
// first and last words name the seed and the block. Its size is no multiple of a page.
constexpr std::size_t kWords = 509;
using Block = std::array<std::uint64_t, kWords>;

std::uint64_t Mix(std::uint64_t value) {
  value = (value ^ (value >> 31U)) * 0x9e3779b97f4a7c15U + 1;
  return value ^ (value >> 29U);
}

// Calls `visit` with each block's offset, bytes and size, until it returns false.
template <typename Visit>
void ForEachBlock(std::uint64_t size, std::uint64_t seed, Visit visit) {
  Block block{};
  std::uint64_t state = Mix(Mix(seed));
  for (std::uint64_t& word : block) word = state = Mix(state);
  for (std::uint64_t offset = 0; offset < size; offset += sizeof block) {
    block.front() = block.back() = Mix(state + offset);
    if (!visit(offset, block.data(), std::min<std::uint64_t>(sizeof block, size - offset))) return;
  }
}

}  // namespace

void FillPattern(std::span<std::byte> bytes, std::uint64_t seed) {
  ForEachBlock(bytes.size(), seed, [&](std::uint64_t offset, const void* block, std::size_t size) {
    std::memcpy(bytes.data() + offset, block, size);
    return true;
  });
}

::testing::AssertionResult HasPattern(std::span<const std::byte> bytes, std::uint64_t size,
                                      std::uint64_t seed) {
  if (bytes.size() != size)
    return ::testing::AssertionFailure() << bytes.size() << " bytes, not " << size;
  auto result = ::testing::AssertionSuccess();
  ForEachBlock(size, seed, [&](std::uint64_t offset, const void* block, std::size_t part) {
    if (std::memcmp(bytes.data() + offset, block, part) == 0) return true;
    result = ::testing::AssertionFailure()
             << "wrong bytes from offset " << offset << " for seed " << seed;
    return false;
  });
  return result;
}

TensorRef PatternTensor(std::uint64_t size, std::uint64_t seed, std::string name) {
  const std::shared_ptr<void> bytes(::operator new(size),
                                    [](void* block) { ::operator delete(block); });
  FillPattern({static_cast<std::byte*>(bytes.get()), size}, seed);
  return {.name = std::move(name),
          .data = bytes.get(),
          .dtype = kUInt8,
          .shape = {static_cast<std::int64_t>(size)},
          .owner = bytes};
}

}  // namespace tensorferry::testing
