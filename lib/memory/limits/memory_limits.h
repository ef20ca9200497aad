#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "memory/limits/allowance.h"

namespace tensorferry::memory {

// What bounds this process's memory: every enclosing cgroup, v1 or v2, and the machine. Passing one
// of them gets a process killed instead of an error, so they are read before memory is taken.
// Thread-safe.
class MemoryLimits {
 public:
  // Finds the cgroups. /proc and /sys are looked for under `root`.
  explicit MemoryLimits(std::string root = "");

  // The least of the cgroups' hard limits.
  Allowance Limit() const;

  // That limit less its reserve: the most that could ever be taken.
  Allowance Ceiling() const;

  // What could be taken now, leaving a reserve below each limit. Clean page cache counts as free.
  Allowance Headroom() const;

 private:
  std::uint64_t HardLimit(const std::string& cgroup) const;
  std::uint64_t Used(const std::string& cgroup) const;

  std::string root_;
  bool v1_ = false;
  std::vector<std::string> cgroups_;  // Directories, from the outermost that is visible to our own.
};

}  // namespace tensorferry::memory
