#include "memory/limits/room.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"

namespace tensorferry::memory {

Room SettingRoom(const char* key, std::uint64_t bytes) {
  return {std::min(bytes, kUnlimited), Shortage::kCap,
          fmt::format("{} ({})", key, base::FormatBytes(bytes))};
}

}  // namespace tensorferry::memory
