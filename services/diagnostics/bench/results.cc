#include "diagnostics/bench/results.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/clock.h"
#include "base/text.h"
#include "cli/terminal.h"
#include "diagnostics/bench/scale.h"

namespace tensorferry::diagnostics::bench {
namespace {

using Json = nlohmann::ordered_json;

#ifdef __OPTIMIZE__
constexpr bool kOptimized = true;
#else
constexpr bool kOptimized = false;
#endif

// By Pattern.
constexpr std::array kHeadings = {"SEND TO RECEIPT", "ROUND TRIP",      "EACH MESSAGE",
                                  "EACH STEP",       "SEND TO RECEIPT", "SEND TO RECEIPT",
                                  "SEND TO RECEIPT"};
constexpr std::array kMeasures = {"send_to_receipt", "round_trip",      "stream",         "step",
                                  "send_to_receipt", "send_to_receipt", "send_to_receipt"};

// By nearest rank.
template <typename T>
T Percentile(std::vector<T> samples, std::size_t percent) {
  std::sort(samples.begin(), samples.end());
  return samples.at((samples.size() * percent + 99) / 100 - 1);
}

template <typename T>
T Median(const std::vector<T>& samples) {
  return Percentile(samples, 50);
}

double Ratio(const Series& series, const WorkloadResult& result) {
  return base::Seconds(Median(series.samples)) /
         base::Seconds(Median(result.series.front().samples));
}

double Microseconds(Duration time) { return static_cast<double>(time.count()) / 1000; }

cli::Row ToRow(const Series& series, const WorkloadResult& result) {
  const std::string name(&series == &result.series.front() ? result.workload.name : "");
  if (series.samples.empty()) return {name, series.contender, "", "-", "-", "-"};
  return {name,
          series.contender,
          fmt::format("{}", fmt::join(series.paths, "+")),
          cli::FormatTime(Median(series.samples)),
          cli::FormatTime(Percentile(series.samples, 99)),
          fmt::format("{:.2f} x", Ratio(series, result)),
          series.consumed.empty() ? "" : cli::FormatTime(Median(series.consumed)),
          cli::FormatTime(Median(series.cpu))};
}

Json ToJson(const Series& series, const WorkloadResult& result) {
  if (series.samples.empty()) return {{"skipped", series.skip_reason}};
  Json json = {{"samples", series.samples.size()},
               {"median_us", Microseconds(Median(series.samples))},
               {"p99_us", Microseconds(Percentile(series.samples, 99))},
               {"ratio", Ratio(series, result)},
               {"cpu_us", Microseconds(Median(series.cpu))}};
  if (!series.consumed.empty()) {
    json["consumed_median_us"] = Microseconds(Median(series.consumed));
    json["consumed_p99_us"] = Microseconds(Percentile(series.consumed, 99));
  }
  if (!series.paths.empty()) json["paths"] = series.paths;
  return json;
}

}  // namespace

void PrintTables(const Results& results) {
  std::vector<cli::Row> rows;
  std::vector<std::string> notes;
  const WorkloadResult* previous = nullptr;
  for (const WorkloadResult& result : results.workloads) {
    if (previous == nullptr || previous->workload.pattern != result.workload.pattern) {
      if (previous != nullptr) rows.emplace_back();
      rows.push_back({kHeadings.at(static_cast<std::size_t>(result.workload.pattern)), "CONTENDER",
                      "PATH", "MEDIAN", "P99", "RATIO", "CONSUMED", "CPU"});
    }
    previous = &result;
    for (const Series& series : result.series) {
      rows.push_back(ToRow(series, result));
      if (series.skip_reason.empty()) continue;
      notes.push_back(fmt::format("{} did not run {}: {}.", series.contender, result.workload.name,
                                  series.skip_reason));
    }
  }
  cli::PrintTable(rows, 3);
  cli::Print("\nAn idle endpoint starts in {}, and its process holds {} besides segments.",
             cli::FormatTime(Median(results.idle.start)),
             base::FormatBytes(Median(results.idle.resident_bytes)));
  cli::Print("{} on {}, interleaved, with every message verified.",
             cli::FormatCount(results.rounds, "round"),
             cli::FormatCount(std::thread::hardware_concurrency(), "CPU"));
  if (!kOptimized) notes.emplace_back("This build is not optimized, so its times mean little.");
  for (const std::string& note : notes) cli::PrintLine(note);
}

void PrintJson(const Results& results) {
  Json json = {{"version", TENSORFERRY_VERSION},
               {"optimized", kOptimized},
               {"cpus", std::thread::hardware_concurrency()},
               {"rounds", results.rounds}};
  for (const WorkloadResult& result : results.workloads) {
    const Workload& workload = result.workload;
    Json entry = {{"name", workload.name},
                  {"measures", kMeasures.at(static_cast<std::size_t>(workload.pattern))},
                  {"tensors", workload.tensors},
                  {"bytes", workload.bytes()},
                  {"baseline", result.series.front().contender}};
    for (const Series& series : result.series) {
      entry["contenders"][series.contender] = ToJson(series, result);
    }
    json["workloads"].push_back(std::move(entry));
  }
  json["idle"] = {{"start_us", Microseconds(Median(results.idle.start))},
                  {"rss_bytes", Median(results.idle.resident_bytes)}};
  cli::PrintLine(json.dump(2));
}

void PrintScaleTable(const ScaleResults& results) {
  std::vector<cli::Row> rows = {{"LOAD", "COST OF A", "SMALL", "COST", "LARGE", "COST", "RATIO"}};
  for (const Scaling& row : results.scalings) {
    rows.push_back({row.load, row.unit, std::to_string(row.small),
                    fmt::format("{:.3g} us", row.small_us), std::to_string(row.large),
                    fmt::format("{:.3g} us", row.large_us),
                    fmt::format("{:.2f}", row.large_us / row.small_us)});
  }
  cli::PrintTable(rows, 2);
  cli::Print("\nA killed receiver's slots are back in {} (median), and at most {}.",
             cli::FormatTime(results.reclaims[results.reclaims.size() / 2]),
             cli::FormatTime(results.reclaims.back()));
}

void PrintScaleJson(const ScaleResults& results) {
  nlohmann::ordered_json out;
  for (const Scaling& row : results.scalings) {
    out["scaling"].push_back({{"load", row.load},
                              {"unit", row.unit},
                              {"small", row.small},
                              {"large", row.large},
                              {"small_us", row.small_us},
                              {"large_us", row.large_us},
                              {"ratio", row.large_us / row.small_us}});
  }
  out["reclaim_median_us"] = base::Seconds(results.reclaims[results.reclaims.size() / 2]) * 1e6;
  out["reclaim_max_us"] = base::Seconds(results.reclaims.back()) * 1e6;
  cli::PrintLine(out.dump(2));
}

}  // namespace tensorferry::diagnostics::bench
