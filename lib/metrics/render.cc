#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <limits>
#include <set>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/text.h"
#include "metrics/catalog.h"
#include "metrics/recorder.h"
#include "metrics/snapshot.h"

namespace tensorferry::metrics {
namespace {

using Series = prometheus::ClientMetric;

prometheus::MetricFamily EmptyFamily(std::string_view name, Type type, std::string_view help) {
  constexpr std::array kTypes = {prometheus::MetricType::Gauge, prometheus::MetricType::Counter,
                                 prometheus::MetricType::Histogram};
  return {.name = std::string(kPrefix).append(name),
          .help = std::string(help),
          .type = kTypes[static_cast<std::size_t>(type)]};
}

Series Labelling(const std::string& endpoint, const std::string& group) {
  Series labels;
  labels.label = {{.name = "endpoint", .value = base::Escape(endpoint)},
                  {.name = "group", .value = base::Escape(group)}};
  return labels;
}

// The serializer reads whichever of the two the family's type calls for.
void Fill(Series& series, double value) { series.gauge.value = series.counter.value = value; }

void Fill(Series& series, std::uint64_t value) { Fill(series, static_cast<double>(value)); }

void FillBuckets(Series& series, std::span<const double> bounds,
                 std::span<const std::uint64_t> counts, double sum) {
  auto& out = series.histogram;
  out.sample_sum = sum;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    out.sample_count += counts[i];
    out.bucket.push_back(
        {.cumulative_count = out.sample_count,
         .upper_bound = i < bounds.size() ? bounds[i] : std::numeric_limits<double>::infinity()});
  }
}

void Fill(Series& series, const Histogram& histogram) {
  FillBuckets(series, Histogram::kBoundsSeconds, histogram.counts, histogram.sum_seconds);
}

template <typename Value>
void Append(prometheus::MetricFamily& family, const Metric& metric, const Series& labels,
            const Value& value) {
  if constexpr (std::is_arithmetic_v<Value>) {
    Fill(family.metric.emplace_back(labels), value);
  } else {
    for (const auto& [key, part] : value) {
      Series& series = family.metric.emplace_back(labels);
      series.label.push_back({.name = std::string(metric.label), .value = base::Escape(key)});
      Fill(series, part);
    }
  }
}

}  // namespace

std::string Render(const Snapshot& snapshot) { return RenderAll({&snapshot, 1}); }

std::string RenderAll(std::span<const Snapshot> snapshots) {
  std::vector<prometheus::MetricFamily> families;
  for (const Metric& metric : Catalog())
    families.push_back(EmptyFamily(metric.name, TypeOf(metric), metric.help));

  std::set<std::pair<std::string, std::string>> seen;
  for (const Snapshot& snapshot : snapshots) {
    if (!seen.emplace(snapshot.endpoint, snapshot.group).second) continue;
    const Series labels = Labelling(snapshot.endpoint, snapshot.group);
    for (std::size_t i = 0; i < families.size(); ++i) {
      const Metric& metric = Catalog()[i];
      std::visit([&](auto field) { Append(families[i], metric, labels, snapshot.*field); },
                 metric.field);
    }
  }
  return prometheus::TextSerializer().Serialize(families);
}

std::string RenderSamples(const Samples& samples, std::span<const double> bounds,
                          const std::string& endpoint, const std::string& group) {
  std::vector<prometheus::MetricFamily> families;
  for (const auto& [family, values] : samples) {
    auto& out = families.emplace_back(EmptyFamily(family->name, family->type, family->help));
    for (const auto& [labels, value] : values) {
      Series& series = out.metric.emplace_back(Labelling(endpoint, group));
      for (std::size_t i = 0; i < labels.size(); ++i) {
        series.label.push_back(
            {.name = std::string(family->labels.at(i)), .value = base::Escape(labels[i])});
      }
      family->type == Type::kHistogram ? FillBuckets(series, bounds, value.counts, value.number)
                                       : Fill(series, value.number);
    }
  }
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace tensorferry::metrics
