#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensorferry/config.h"

namespace tensorferry::diagnostics::bench {

// The median cost of one unit of work, under a small load and a large one.
struct Scaling {
  std::string load;
  std::string unit;
  std::uint64_t small = 0;
  std::uint64_t large = 0;
  double small_us = 0;
  double large_us = 0;
};

struct ScaleResults {
  std::vector<Scaling> scalings;
  std::vector<Duration> reclaims;
};

void PrintScaleTable(const ScaleResults& results);
void PrintScaleJson(const ScaleResults& results);

// The two loads take turns, between endpoints of this process.
std::vector<Scaling> MeasureScaling(std::uint64_t rounds, Config config);

// From SIGKILL of a receiver that holds 64 MiB of views until the sender has every slot back, in
// ascending order.
std::vector<Duration> MeasureReclaim(std::uint64_t rounds, const Config& config);

}  // namespace tensorferry::diagnostics::bench
