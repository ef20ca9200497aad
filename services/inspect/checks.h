#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensorferry/config.h"

namespace tensorferry::inspect {

struct Finding {
  enum class Level : std::uint8_t { kOk, kWarning, kError };

  std::string check;
  Level level = Level::kOk;
  std::string detail;
  std::string fix;  // Unless it is kOk.
};

Finding Warning(std::string detail, std::string fix);

// How much this process may lock.
std::uint64_t LockLimit();
inline constexpr const char* kHowToRaiseLockLimit =
    "ulimit -l unlimited; with Docker, --ulimit memlock=-1; in Kubernetes, LimitMEMLOCK=infinity "
    "in the container runtime's unit";

// How well this machine, as this process sees it, suits an endpoint with these settings. If it
// `is_running`, what it takes is already counted among what live endpoints have.
std::vector<Finding> CheckMachine(const Config& config, bool is_running);

}  // namespace tensorferry::inspect
