#pragma once

#include <cstdint>

namespace tensorferry::base {

// A number from the kernel's generator, never 0.
std::uint64_t RandomId();

}  // namespace tensorferry::base
