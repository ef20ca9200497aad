#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

#include "base/clock.h"
#include "tensorferry/config.h"
#include "tensorferry/report/v1/report.pb.h"

namespace tensorferry::inspect {

using report::v1::Report;

// The reports of every live endpoint of a run_dir.
struct NodeReports {
  // It waits half a second at most. Throws ConfigError if run_dir is not this user's.
  static NodeReports Take(const Config& config);

  std::string run_dir;
  base::Time time;
  std::map<std::string, Report> reports;  // By an id of the instance.
  std::size_t silent = 0;                 // Alive, but stopped or stuck.
};

// Returns 0 if the report has no figure of that name.
double FigureOf(const Report& report, std::string_view name);

// What views keep of segments whose sender or receiver has gone, counting each process once.
std::uint64_t RetainedBytes(const NodeReports& node);

}  // namespace tensorferry::inspect
