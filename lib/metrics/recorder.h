#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/mutex.h"
#include "metrics/catalog.h"

namespace tensorferry::metrics {

// A metric of a worker or a gateway.
struct Family {
  std::string_view name;  // Without the prefix.
  Type type;
  std::vector<std::string_view> labels;  // Besides endpoint and group.
  std::string_view help;
};

using Labels = std::vector<std::string>;

// One series.
struct Sample {
  double number = 0;                  // Or a histogram's sum.
  std::vector<std::uint64_t> counts;  // For each bucket and then for the rest. Not cumulative.
};
using Samples = std::map<const Family*, std::map<Labels, Sample>>;

// Prometheus's text format.
std::string RenderSamples(const Samples& samples, std::span<const double> bounds,
                          const std::string& endpoint, const std::string& group);

// Holds the values of a worker's or a gateway's metrics. Thread-safe.
class Recorder {
 public:
  // Its histograms have buckets up to `longest_time`.
  explicit Recorder(Duration longest_time);

  void Add(const Family& family, const Labels& labels, double amount = 1);
  void Set(const Family& family, const Labels& labels, double value);
  void Observe(const Family& family, const Labels& labels, Duration duration);

  std::string Render(const std::string& endpoint, const std::string& group) const;

 private:
  std::vector<double> bounds_;
  mutable base::Mutex mutex_;
  Samples values_ TF_GUARDED_BY(mutex_);
};

}  // namespace tensorferry::metrics
