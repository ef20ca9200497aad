#pragma once

#include <cstdint>
#include <functional>

#include "diagnostics/bench/results.h"

namespace tensorferry::diagnostics::bench {

// Runs the workload of this index between this process and a new subprocess: a warm-up, then
// `rounds` in which the contenders take turns. `on_round` is told how many are done.
WorkloadResult RunWorkload(const Workload& workload, std::uint64_t rounds, const Config& config,
                           const std::function<void(std::uint64_t)>& on_round);

}  // namespace tensorferry::diagnostics::bench
