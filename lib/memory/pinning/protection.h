#pragma once

#include <vector>

#include "memory/pinning/pages.h"

namespace tensorferry::memory {

struct ProtectionRange {
  Pages pages;
  bool writable = false;
};

// Cuts `pages` wherever their protection changes. Throws InvalidArgument if any cannot be read.
std::vector<ProtectionRange> SplitByProtection(Pages pages);

}  // namespace tensorferry::memory
