#pragma once

#include <string>

namespace tensorferry::device {

// Starts registering the process's pinned memory, present and future, with the CUDA driver, in the
// primary context of device `ordinal`. Without a driver or that device it warns once and returns.
void StartRegistration(int ordinal);

// Empty once registration has started.
std::string WhyNotRegistering();

}  // namespace tensorferry::device
