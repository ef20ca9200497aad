#include "diagnostics/bench/trace.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/text.h"
#include "cli/stop.h"
#include "cli/system.h"
#include "cli/terminal.h"
#include "config/words.h"
#include "diagnostics/bench/contender.h"
#include "diagnostics/common/helpers.h"

namespace tensorferry::diagnostics::bench {
namespace {

// The trace's clock runs this much faster. By that clock, decode holds a cache so long for a token.
constexpr double kSpeedUp = 30;
constexpr double kMillisecondsAToken = 20;

struct TracedRequest {
  double arrival_ms = 0;
  double prompt_tokens = 0;
  double output_tokens = 0;
};

std::vector<TracedRequest> ReadTrace(const std::string& path) {
  std::ifstream file(path);
  cli::Require(file.is_open(), "read", path);
  std::vector<TracedRequest> requests;
  int number = 0;
  for (std::string line; std::getline(file, line);) {
    ++number;
    if (config::Trim(line).empty()) continue;
    const auto json = nlohmann::json::parse(line, nullptr, false);
    if (json.is_discarded()) {
      throw InvalidArgument(fmt::format("{}, line {}: not valid JSON. Each line is one object",
                                        base::Quote(path), number));
    }
    const auto field = [&](const char* name) {
      if (json.is_object() && json.contains(name) && json[name].is_number() && json[name] >= 0 &&
          json[name] < 1e13)
        return json[name].get<double>();
      throw InvalidArgument(fmt::format("{}, line {}: expected a JSON object with the number {}",
                                        base::Quote(path), number, name));
    };
    requests.push_back({field("timestamp"), field("input_length"), field("output_length")});
  }
  if (requests.empty()) throw InvalidArgument(base::Quote(path) + " holds no request");
  std::ranges::sort(requests, {}, &TracedRequest::arrival_ms);
  return requests;
}

Duration Replayed(double milliseconds) {
  return Duration(static_cast<std::int64_t>(milliseconds * 1e6 / kSpeedUp));
}

}  // namespace

void ReplayTrace(const std::string& path, std::uint64_t largest, const Config& config,
                 bool as_json) {
  const std::vector<TracedRequest> requests = ReadTrace(path);
  const double longest =
      std::max(std::ranges::max(requests, {}, &TracedRequest::prompt_tokens).prompt_tokens, 1.0);
  const TensorRef source = RandomTensors(1, {static_cast<std::int64_t>(largest / 2)}, 1).at(0);
  Endpoint prefill({}, config);
  Endpoint decode({}, config);

  std::multimap<base::Time, Message> held;
  std::vector<double> latencies_ms;
  double bytes = 0;
  double fragmentation = 0;
  double mapped = 0;
  const base::Time start = base::Clock::now();
  for (const TracedRequest& request : requests) {
    const base::Time due = start + Replayed(request.arrival_ms - requests[0].arrival_ms);
    if (cli::AwaitStop(std::clamp<Duration>(due - base::Clock::now(), {}, std::chrono::hours(1))))
      throw cli::Stopped();
    held.erase(held.begin(), held.upper_bound(due));
    // Each starts elsewhere in the source, so that an earlier message's bytes do not verify.
    TensorRef cache = source;
    cache.shape = {static_cast<std::int64_t>(request.prompt_tokens / longest *
                                             static_cast<double>(source.shape[0]))};
    cache.data = static_cast<const std::uint16_t*>(source.data) +
                 latencies_ms.size() % (source.shape[0] - cache.shape[0] + 1);

    const base::Time sent = base::Clock::now();
    prefill.Send(decode.name(), {cache});
    const Message message = decode.Recv({.timeout = kWaitTimeout});
    latencies_ms.push_back(base::Seconds(base::Clock::now() - sent) * 1e3);
    if (message.nbytes() > 0 &&
        std::memcmp(message.at(0).data(), cache.data, message.nbytes()) != 0)
      throw Corrupt("a cache arrived changed");
    held.emplace(due + Replayed(request.output_tokens * kMillisecondsAToken), message);
    bytes += static_cast<double>(message.nbytes());
    const auto stats = prefill.stats();
    fragmentation = std::max(fragmentation, stats.at("arena_fragmentation_ratio"));
    mapped = std::max(mapped, stats.at("arena_mapped_bytes"));
  }

  std::ranges::sort(latencies_ms);
  const auto rank = [&](std::size_t percent) {
    return latencies_ms[(latencies_ms.size() * percent + 99) / 100 - 1];
  };
  const nlohmann::ordered_json report = {{"requests", requests.size()},
                                         {"mebibytes", bytes / kMiB},
                                         {"p50_ms", rank(50)},
                                         {"p99_ms", rank(99)},
                                         {"max_ms", rank(100)},
                                         {"peak_arena_mebibytes", mapped / kMiB},
                                         {"peak_fragmentation", fragmentation},
                                         {"spills", prefill.stats().at("spills_total")}};
  if (as_json) return cli::PrintLine(report.dump(2));
  std::vector<cli::Row> rows;
  for (const auto& item : report.items())
    rows.push_back({item.key(), fmt::format("{:.5g}", item.value().get<double>())});
  cli::PrintTable(rows, 1);
}

}  // namespace tensorferry::diagnostics::bench
