#include "bench/results.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/clock.h"
#include "base/text.h"
#include "bench/scale.h"
#include "cli/terminal.h"

namespace tensorferry::bench {
namespace {

using Json = nlohmann::ordered_json;

#ifdef __OPTIMIZE__
constexpr bool kOptimized = true;
#else
constexpr bool kOptimized = false;
#endif

// By Pattern.
constexpr std::array kHeadings = {"SEND TO RECEIPT", "ROUND TRIP", "EACH MESSAGE",
                                  "SEND TO RECEIPT", "SEND TO RECEIPT"};
constexpr std::array kMeasures = {"send_to_receipt", "round_trip", "stream", "send_to_receipt",
                                  "send_to_receipt"};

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

double Ratio(const Series& series, const Race& race) {
  return base::Seconds(Median(series.samples)) / base::Seconds(Median(race.series.front().samples));
}

double Microseconds(Duration time) { return static_cast<double>(time.count()) / 1000; }

cli::Row ToRow(const Series& series, const Race& race) {
  const std::string name(&series == &race.series.front() ? race.workload.name : "");
  if (series.samples.empty()) return {name, series.contender, "", "-", "-", "-"};
  return {name,
          series.contender,
          fmt::format("{}", fmt::join(series.paths, "+")),
          cli::FormatTime(Median(series.samples)),
          cli::FormatTime(Percentile(series.samples, 99)),
          fmt::format("{:.2f} x", Ratio(series, race)),
          series.consumed.empty() ? "" : cli::FormatTime(Median(series.consumed)),
          cli::FormatTime(Median(series.cpu))};
}

Json ToJson(const Series& series, const Race& race) {
  if (series.samples.empty()) return {{"skipped", series.obstacle}};
  Json json = {{"samples", series.samples.size()},
               {"median_us", Microseconds(Median(series.samples))},
               {"p99_us", Microseconds(Percentile(series.samples, 99))},
               {"ratio", Ratio(series, race)},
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
  const Race* previous = nullptr;
  for (const Race& race : results.races) {
    if (previous == nullptr || previous->workload.pattern != race.workload.pattern) {
      if (previous != nullptr) rows.emplace_back();
      rows.push_back({kHeadings.at(static_cast<std::size_t>(race.workload.pattern)), "CONTENDER",
                      "PATH", "MEDIAN", "P99", "RATIO", "CONSUMED", "CPU"});
    }
    previous = &race;
    for (const Series& series : race.series) {
      rows.push_back(ToRow(series, race));
      if (series.obstacle.empty()) continue;
      notes.push_back(fmt::format("{} did not run {}: {}.", series.contender, race.workload.name,
                                  series.obstacle));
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
  for (const Race& race : results.races) {
    const Workload& workload = race.workload;
    Json entry = {{"name", workload.name},
                  {"measures", kMeasures.at(static_cast<std::size_t>(workload.pattern))},
                  {"tensors", workload.tensors},
                  {"bytes", workload.bytes()},
                  {"baseline", race.series.front().contender}};
    for (const Series& series : race.series) {
      entry["contenders"][series.contender] = ToJson(series, race);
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

}  // namespace tensorferry::bench
