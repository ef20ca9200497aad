#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "metrics/catalog.h"

namespace tensorferry::metrics {

// A metric of a worker or a gateway.
struct Family {
  std::string_view name;  // Without the prefix.
  Type type;
  std::vector<std::string_view> labels;  // Besides endpoint and group.
  std::string_view help;
};

// The values of such metrics. Thread-safe.
class Recorder {
 public:
  using Labels = std::vector<std::string>;

  void Add(const Family& family, const Labels& labels, double amount = 1);
  void Set(const Family& family, const Labels& labels, double value);
  void Observe(const Family& family, const Labels& labels, Duration duration);

  // Prometheus's text format.
  std::string Render(const std::string& endpoint, const std::string& group) const;

 private:
  struct Value {
    double number = 0;
    Histogram histogram;
  };

  mutable std::mutex mutex_;
  std::map<const Family*, std::map<Labels, Value>> values_;
};

}  // namespace tensorferry::metrics
