#pragma once

#include <functional>

#include "tensorferry/config.h"

namespace tensorferry::pipeline {

inline constexpr int kFirstMetricsPort = 9464;

// The `metrics.listen` of a service that was given none: the first free port from that one. It is
// no real address, since one who asks for that very port must not be moved to another.
inline constexpr const char* kAnyMetricsPort = "default.invalid:1";

// Calls `start` with `config`, trying one port after another if it has kAnyMetricsPort.
void StartOnFreePort(Config config, const std::function<void(const Config&)>& start);

}  // namespace tensorferry::pipeline
