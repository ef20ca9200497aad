#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "base/clock.h"
#include "memory/sizes.h"

namespace tensorferry::memory {

// Why a tier could not take a request. kCgroup also stands for the machine's own memory.
enum class Shortage : std::uint8_t { kCap, kFragmented, kShmFull, kCgroup };

inline constexpr std::array kShortageNames = {"cap", "fragmented", "shm_full", "cgroup"};

// How many bytes some limit leaves.
struct Allowance {
  std::uint64_t bytes = kUnlimited;
  Shortage shortage = Shortage::kCap;
  std::string limit;  // Completes "limited by ...".

  // Keeps the smaller of the two.
  void Narrow(Allowance other) {
    if (other.bytes < bytes) *this = std::move(other);
  }
};

// The allowance that the setting `key` gives.
Allowance SettingAllowance(const char* key, std::uint64_t bytes);

// How long a measurement of free space or memory is trusted. Nothing tells us when those change.
inline constexpr Duration kAllowanceLifetime = std::chrono::milliseconds(50);

}  // namespace tensorferry::memory
