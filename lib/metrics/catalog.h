#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "metrics/snapshot.h"

// The one table of metrics. Scrapes, Endpoint::stats and docs/metrics.md all come from it.
namespace tensorferry::metrics {

inline constexpr std::string_view kPrefix = "tensorferry_";

using Histograms = std::map<std::string, Histogram>;

enum class Type : std::uint8_t { kGauge, kCounter, kHistogram };

struct Metric {
  std::string_view name;  // Without the prefix.
  std::variant<std::uint64_t Snapshot::*, double Snapshot::*, Labelled Snapshot::*,
               Histograms Snapshot::*>
      field;
  std::string_view label;  // Besides endpoint and group. Empty if there is none.
  std::string_view help;
};

std::span<const Metric> Catalog();

Type TypeOf(const Metric& metric);

}  // namespace tensorferry::metrics
