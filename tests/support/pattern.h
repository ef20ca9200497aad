#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tensorferry/message.h"
#include "tensorferry/tensor.h"

// Test data in which every byte depends on a seed and on its place.
namespace tensorferry::testing {

void FillPattern(std::span<std::byte> bytes, std::uint64_t seed);
::testing::AssertionResult HasPattern(std::span<const std::byte> bytes, std::uint64_t size,
                                      std::uint64_t seed);

// A uint8 tensor of the pattern, which owns its bytes.
TensorRef PatternTensor(std::uint64_t size, std::uint64_t seed, std::string name = "x");

}  // namespace tensorferry::testing
