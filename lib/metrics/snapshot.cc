#include "metrics/snapshot.h"

#include <algorithm>
#include <numeric>

#include "base/clock.h"
#include "metrics/catalog.h"

namespace tensorferry::metrics {
namespace {

using Flat = std::map<std::string, double>;

void Add(Flat& flat, const std::string& name, double value) { flat[name] = value; }

void Add(Flat& flat, const std::string& name, std::uint64_t value) {
  flat[name] = static_cast<double>(value);
}

void Add(Flat& flat, const std::string& name, const Labelled& values) {
  double& sum = flat[name];
  for (const auto& [label, value] : values) sum += static_cast<double>(value);
}

void Add(Flat& flat, const std::string& name, const Histograms& histograms) {
  double& sum = flat[name + "_sum"];
  double& count = flat[name + "_count"];
  for (const auto& [label, histogram] : histograms) {
    sum += histogram.sum_seconds;
    count += std::accumulate(histogram.counts.begin(), histogram.counts.end(), 0.0);
  }
  flat[name] = sum;
}

}  // namespace

void Histogram::Observe(Duration duration) {
  const double seconds = base::Seconds(std::max(duration, Duration::zero()));
  const auto bucket = std::lower_bound(kBoundsSeconds.begin(), kBoundsSeconds.end(), seconds) -
                      kBoundsSeconds.begin();
  ++counts[static_cast<std::size_t>(bucket)];
  sum_seconds += seconds;
}

std::map<std::string, double> Flatten(const Snapshot& snapshot) {
  Flat flat;
  for (const Metric& metric : Catalog()) {
    std::visit([&](auto field) { Add(flat, std::string(metric.name), snapshot.*field); },
               metric.field);
  }
  return flat;
}

}  // namespace tensorferry::metrics
