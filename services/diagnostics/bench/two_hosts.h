#pragma once

#include <cstdint>
#include <string>

#include "diagnostics/bench/comparison.h"

// The benchmark of a real link: one host serves, and another calls it.
namespace tensorferry::diagnostics::bench {

// Answers callers until a stop is requested.
void ServeLink(const Config& config);

Comparisons CompareOverLink(const std::string& address, std::uint64_t bytes, std::uint64_t rounds,
                            const Config& config);

}  // namespace tensorferry::diagnostics::bench
