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
struct Room {
  std::uint64_t bytes = kUnlimited;
  Shortage shortage = Shortage::kCap;
  std::string limit;  // Completes "limited by ...".

  void Narrow(Room other) {
    if (other.bytes < bytes) *this = std::move(other);
  }
};

// The room that the setting `key` gives.
Room SettingRoom(const char* key, std::uint64_t bytes);

// How long a look at the room outside the process is trusted. Nothing tells us when it changes.
inline constexpr Duration kRoomLifetime = std::chrono::milliseconds(50);

}  // namespace tensorferry::memory
