#pragma once

#include "diagnostics/bench/results.h"

namespace tensorferry::diagnostics::bench {

// Starts an endpoint in each of a few fresh processes, one after another.
IdleCost MeasureIdle(const Config& config);

}  // namespace tensorferry::diagnostics::bench
