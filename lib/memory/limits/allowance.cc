#include "memory/limits/allowance.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"

namespace tensorferry::memory {

Allowance SettingAllowance(const char* key, std::uint64_t bytes) {
  return {std::min(bytes, kUnlimited), Shortage::kCap,
          fmt::format("{} ({})", key, base::FormatBytes(bytes))};
}

}  // namespace tensorferry::memory
