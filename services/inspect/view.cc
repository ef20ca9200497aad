#include "inspect/view.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "cli/terminal.h"

namespace tensorferry::inspect {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::size_t kMapWidth = 64;
constexpr std::size_t kShownSlots = 10;

struct EndpointSample {
  double Rate(const std::string& counter) const {
    return earlier == nullptr ? 0
                              : (FigureOf(*now, counter) - FigureOf(*earlier, counter)) / seconds;
  }

  const Report* now;
  const Report* earlier;
  double seconds;
  std::string label;
};

std::vector<EndpointSample> EndpointSamples(const NodeReports& node, const NodeReports& before) {
  std::vector<EndpointSample> all;
  for (const auto& [id, report] : node.reports) {
    const auto earlier = before.reports.find(id);
    all.push_back(
        {&report, earlier == before.reports.end() ? nullptr : &earlier->second,
         base::Seconds(node.time - before.time),
         base::Escape((report.group() == "default" ? "" : report.group() + "/") + report.name())});
  }
  std::ranges::sort(all, {}, &EndpointSample::label);
  return all;
}

std::string Size(double bytes) { return base::FormatBytes(static_cast<std::uint64_t>(bytes)); }

// A character for each equal share of the segments of a tier, laid end to end.
std::string MapOf(const Report& report, std::string_view tier) {
  std::uint64_t total = 0;
  for (const auto& segment : report.segments())
    total += segment.tier() == tier ? segment.size() : 0;
  if (total == 0) return "";
  std::array<double, kMapWidth> cells{};
  double at = 0;
  for (const auto& segment : report.segments()) {
    if (segment.tier() != tier) continue;
    for (const char percent : segment.occupancy()) {
      const double end = at + static_cast<double>(segment.size() * kMapWidth) /
                                  static_cast<double>(total * segment.occupancy().size());
      for (auto cell = static_cast<std::size_t>(at);
           cell < kMapWidth && static_cast<double>(cell) < end; ++cell) {
        cells[cell] += percent * (std::min(end, static_cast<double>(cell + 1)) -
                                  std::max(at, static_cast<double>(cell)));
      }
      at = end;
    }
  }
  std::string map;
  for (const double percent : cells) map += percent < 1e-6 ? '.' : (percent < 99 ? '+' : '#');
  return map;
}

std::string Flow(const EndpointSample& one, const std::string& counter) {
  std::vector<std::string> parts;
  const Config defaults;  // They allow every path.
  for (const Path path : defaults.paths) {
    if (const double rate = one.Rate(fmt::format("{}.{}", counter, ToString(path))); rate > 0)
      parts.push_back(fmt::format("{}/s {}", Size(rate), ToString(path)));
  }
  return parts.empty() ? "-" : fmt::format("{}", fmt::join(parts, ", "));
}

std::vector<cli::Row> EndpointRows(const std::vector<EndpointSample>& all) {
  std::vector<cli::Row> rows = {{"ENDPOINT", "PID", "USED", "MAPPED", "LIMIT", "FRAG", "SLOTS",
                                 "SPILLED", "SPILLS/s", "PINNED", "RETAINED", "INBOX", "SENDING",
                                 "RECEIVING"}};
  for (const EndpointSample& one : all) {
    const auto figure = [&](const char* name) { return FigureOf(*one.now, name); };
    rows.push_back({one.label, std::to_string(one.now->pid()), Size(figure("arena_used_bytes")),
                    Size(figure("arena_mapped_bytes")), Size(figure("arena_limit_bytes")),
                    fmt::format("{:.2f}", figure("arena_fragmentation_ratio")),
                    fmt::format("{:.0f}", figure("arena_live_slots")), Size(figure("spill_bytes")),
                    fmt::format("{:.1f}", one.Rate("spills_total")), Size(figure("pinned_bytes")),
                    Size(figure("retained_bytes")), Size(figure("inbox_bytes")),
                    Flow(one, "sent_bytes_total"), Flow(one, "received_bytes_total")});
  }
  return rows;
}

std::vector<cli::Row> StageRows(const std::vector<EndpointSample>& all) {
  std::vector<cli::Row> rows = {
      {"WORKER", "STAGE", "QUEUED", "RUNNING", "PAUSED", "STUCK", "LONGEST CALL"}};
  for (const EndpointSample& one : all) {
    if (!one.now->has_stage()) continue;
    const auto& stage = one.now->stage();
    rows.push_back({one.label, base::Escape(stage.name()), std::to_string(stage.queued()),
                    std::to_string(stage.running()), std::to_string(stage.paused()),
                    std::to_string(stage.stuck()),
                    fmt::format("{:.1f} s", stage.longest_call_seconds())});
  }
  return rows;
}

std::vector<cli::Row> MapRows(const std::vector<EndpointSample>& all) {
  std::vector<cli::Row> rows = {{"ENDPOINT", "TIER", "MAP (# full, + partly used, . free)"}};
  for (const EndpointSample& one : all) {
    for (const char* tier : {"arena", "spill"}) {
      if (const std::string map = MapOf(*one.now, tier); !map.empty())
        rows.push_back({one.label, tier, map});
    }
  }
  return rows;
}

std::vector<cli::Row> SlotRows(const std::vector<EndpointSample>& all) {
  std::multimap<double, cli::Row, std::greater<>> by_age;
  for (const EndpointSample& one : all) {
    for (const auto& slot : one.now->oldest_slots()) {
      by_age.emplace(slot.age_seconds(),
                     cli::Row{one.label, base::Quote(slot.request_id()),
                              base::Escape(fmt::format("{}", fmt::join(slot.holders(), ", "))),
                              slot.kind(), slot.tier(), base::FormatBytes(slot.size()),
                              fmt::format("{:.1f} s", slot.age_seconds())});
    }
  }
  std::vector<cli::Row> rows = {
      {"OLDEST SLOTS OF", "REQUEST", "HELD BY", "KIND", "TIER", "SIZE", "AGE"}};
  for (auto& [age, row] : by_age) {
    if (rows.size() <= kShownSlots) rows.push_back(std::move(row));
  }
  return rows;
}

std::vector<cli::Row> PeerRows(const std::vector<EndpointSample>& all) {
  std::vector<cli::Row> rows = {{"ENDPOINT", "PEER", "PATH", "CHANNEL", "HOLDS", "WHY NOT SHM"}};
  for (const EndpointSample& one : all) {
    for (const auto& peer : one.now->peers()) {
      rows.push_back({one.label, base::Escape(peer.name()), peer.up() ? peer.path() : "down",
                      peer.channel(), base::FormatBytes(peer.held_bytes()),
                      base::Printable(peer.reason())});
    }
  }
  return rows;
}

Json EndpointJson(const EndpointSample& one) {
  const Report& report = *one.now;
  Json json = {{"name", report.name()},
               {"group", report.group()},
               {"address", report.address()},
               {"pid", report.pid()}};
  for (const auto& figure : report.figures()) {
    json["stats"][figure.name()] = figure.value();
    if (figure.name().find("_total") != std::string::npos)
      json["rates"][figure.name()] = one.Rate(figure.name());
  }
  if (const auto& stage = report.stage(); report.has_stage()) {
    json["stage"] = {
        {"name", stage.name()},       {"queued", stage.queued()},
        {"running", stage.running()}, {"paused", stage.paused()},
        {"stuck", stage.stuck()},     {"longest_call_seconds", stage.longest_call_seconds()}};
  }
  json["segments"] = json["peers"] = json["oldest_slots"] = Json::array();
  for (const auto& segment : report.segments()) {
    json["segments"].push_back({{"tier", segment.tier()},
                                {"bytes", segment.size()},
                                {"used_percent", std::vector<int>(segment.occupancy().begin(),
                                                                  segment.occupancy().end())}});
  }
  for (const auto& peer : report.peers()) {
    json["peers"].push_back({{"name", peer.name()},
                             {"up", peer.up()},
                             {"path", peer.path()},
                             {"channel", peer.channel()},
                             {"reason", peer.reason()},
                             {"held_bytes", peer.held_bytes()}});
  }
  for (const auto& slot : report.oldest_slots()) {
    json["oldest_slots"].push_back(
        {{"age_seconds", slot.age_seconds()},
         {"bytes", slot.size()},
         {"tier", slot.tier()},
         {"kind", slot.kind()},
         {"request_id", slot.request_id()},
         {"holders", std::vector<std::string>(slot.holders().begin(), slot.holders().end())}});
  }
  return json;
}

}  // namespace

std::vector<std::string> DrawReports(const NodeReports& node, const NodeReports& before) {
  const std::vector<EndpointSample> all = EndpointSamples(node, before);
  std::vector<std::string> lines = {fmt::format(
      "{} in {}{}", cli::FormatCount(all.size(), "endpoint"), base::Quote(node.run_dir),
      node.silent == 0 ? "" : fmt::format(", and {} alive but not answering", node.silent))};
  const auto add = [&](const std::vector<cli::Row>& rows, std::size_t text_columns) {
    if (rows.size() == 1) return;
    lines.emplace_back();
    for (std::string& line : cli::FormatTable(rows, text_columns)) lines.push_back(std::move(line));
  };
  add(EndpointRows(all), 1);
  add(StageRows(all), 2);
  add(MapRows(all), 3);
  add(SlotRows(all), 5);
  add(PeerRows(all), 5);
  return lines;
}

std::string ReportsJson(const NodeReports& node, const NodeReports& before) {
  Json json = {
      {"run_dir", node.run_dir}, {"not_answering", node.silent}, {"endpoints", Json::array()}};
  for (const EndpointSample& one : EndpointSamples(node, before))
    json["endpoints"].push_back(EndpointJson(one));
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

}  // namespace tensorferry::inspect
