#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "diagnostics/bench/workload.h"
#include "tensorferry/config.h"

namespace tensorferry::diagnostics::bench {

struct Series {
  std::string contender;
  std::string skip_reason;      // Why there are no samples.
  std::set<std::string> paths;  // Those that its messages took, where it has a choice.
  std::vector<Duration> samples;
  std::vector<Duration> consumed;  // Until the receiver had read every byte.
  std::vector<Duration> cpu;       // Of both processes, for a message.
};

struct WorkloadResult {
  Workload workload;
  std::vector<Series> series;  // The first is the baseline.
};

// One sample of each for each process started.
struct IdleCost {
  std::vector<Duration> start;
  std::vector<std::uint64_t> resident_bytes;  // Apart from segments.
};

struct Results {
  std::uint64_t rounds = 0;
  std::vector<WorkloadResult> workloads;
  IdleCost idle;
};

void PrintTables(const Results& results);
void PrintJson(const Results& results);

}  // namespace tensorferry::diagnostics::bench
