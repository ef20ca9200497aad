#include "diagnostics/bench/comparison.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/clock.h"
#include "base/text.h"
#include "cli/stop.h"
#include "cli/terminal.h"

namespace tensorferry::diagnostics::bench {
namespace {

constexpr std::uint64_t kUntimedRounds = 2;

double Speed(const Comparison::Way& way, const Comparison::Way& baseline) {
  return base::Seconds(baseline.median) / base::Seconds(way.median);
}

double GigabytesPerSecond(const Comparison& job, const Comparison::Way& way) {
  return static_cast<double>(job.bytes) / base::Seconds(way.median) / 1e9;
}

}  // namespace

Duration Time(const std::function<void()>& work) {
  const base::Time start = base::Clock::now();
  work();
  return base::Clock::now() - start;
}

Comparison& Comparison::Measure(std::uint64_t rounds) {
  std::vector<std::vector<Duration>> samples(ways.size());
  for (std::uint64_t round = 0; round < kUntimedRounds + rounds; ++round) {
    for (std::size_t i = 0; i < ways.size(); ++i) {
      cli::ThrowIfStopRequested();
      const Duration time = ways[i].run();
      if (round >= kUntimedRounds) samples[i].push_back(time);
    }
  }
  for (std::size_t i = 0; i < ways.size(); ++i) {
    std::ranges::sort(samples[i]);
    ways[i].median = samples[i][rounds / 2];
    ways[i].p99 = samples[i][(rounds * 99 + 99) / 100 - 1];
    ways[i].run = nullptr;
  }
  return *this;
}

void Comparisons::PrintTables() const {
  for (const Comparison& job : jobs) {
    std::vector<cli::Row> rows = {
        {fmt::format("{}, {}", job.job, base::FormatBytes(job.bytes)), "MEDIAN", "P99", "GB/s"}};
    for (std::size_t i = 0; i < job.baselines; ++i) rows[0].push_back("x " + job.ways[i].name);
    for (const Comparison::Way& way : job.ways) {
      rows.push_back({"  " + way.name, cli::FormatTime(way.median), cli::FormatTime(way.p99),
                      job.bytes < kMiB ? "" : fmt::format("{:.3g}", GigabytesPerSecond(job, way))});
      for (std::size_t i = 0; i < job.baselines; ++i) {
        rows.back().push_back(fmt::format("{:.2f}", Speed(way, job.ways[i])));
      }
    }
    cli::PrintTable(rows, 1);
    cli::PrintLine("");
  }
  if (!overloads.empty()) {
    std::vector<cli::Row> rows = {
        {"Ten times the admitted load", "CALLS", "SERVED", "PEAK MEMORY", "BOUND"}};
    for (const Overload& one : overloads) {
      rows.push_back({"  " + one.call, std::to_string(one.calls), std::to_string(one.served),
                      base::FormatBytes(one.peak), base::FormatBytes(one.bound)});
    }
    cli::PrintTable(rows, 1);
    cli::PrintLine("");
  }
  cli::Print("Ratios are of speed, so more is faster. Measured on {}.", subject);
}

void Comparisons::PrintJson() const {
  nlohmann::ordered_json json = {{"subject", subject}};
  for (const Comparison& job : jobs) {
    auto& entry = json["jobs"][job.job] = {{"bytes", job.bytes}};
    for (const Comparison::Way& way : job.ways) {
      auto& figures = entry["ways"][way.name] = {{"median_us", base::Seconds(way.median) * 1e6},
                                                 {"p99_us", base::Seconds(way.p99) * 1e6}};
      for (std::size_t i = 0; i < job.baselines; ++i) {
        figures["speed_against"][job.ways[i].name] = Speed(way, job.ways[i]);
      }
    }
  }
  for (const Overload& one : overloads) {
    json["overloads"][one.call] = {{"calls", one.calls},
                                   {"served", one.served},
                                   {"peak_bytes", one.peak},
                                   {"bound_bytes", one.bound}};
  }
  cli::PrintLine(json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
}

}  // namespace tensorferry::diagnostics::bench
