#pragma once

#include "bench/results.h"

namespace tensorferry::bench {

// Starts an endpoint in each of a few fresh processes, one after another.
IdleCost MeasureIdle(const Config& config);

}  // namespace tensorferry::bench
