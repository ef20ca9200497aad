#pragma once

#include <functional>

#include "tensorferry/config.h"

namespace tensorferry::pipeline {

inline constexpr int kFirstMetricsPort = 9464;

// The `metrics.listen` of a service that was given none. It means the first free port from
// kFirstMetricsPort. It is not a real address, so that a service that asks for that port by number
// is never moved to another.
inline constexpr const char* kAnyMetricsPort = "default.invalid:1";

// Calls `start` with `config`, trying one port after another if it has kAnyMetricsPort.
void StartOnFreePort(Config config, const std::function<void(const Config&)>& start);

}  // namespace tensorferry::pipeline
