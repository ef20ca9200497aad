#pragma once

#include <unistd.h>

#include <cstdint>

namespace tensorferry::memory {

// More than any machine has, yet far enough from overflow to be rounded up or added to.
inline constexpr std::uint64_t kUnlimited = std::uint64_t{1} << 62U;

constexpr std::uint64_t RoundDown(std::uint64_t value, std::uint64_t unit) {
  return value - value % unit;
}

constexpr std::uint64_t RoundUp(std::uint64_t value, std::uint64_t unit) {
  return RoundDown(value + unit - 1, unit);
}

// Subtraction that stops at 0.
constexpr std::uint64_t Minus(std::uint64_t value, std::uint64_t taken) {
  return value > taken ? value - taken : 0;
}

inline std::uint64_t PageSize() {
  static const auto size = static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
  return size;
}

inline std::uint64_t WholePages(std::uint64_t bytes) { return RoundUp(bytes, PageSize()); }

}  // namespace tensorferry::memory
