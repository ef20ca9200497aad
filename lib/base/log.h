#pragma once

#include <fmt/core.h>

#include <atomic>
#include <cstdint>
#include <string_view>
#include <utility>

#include "base/clock.h"
#include "tensorferry/log.h"

namespace tensorferry::base {

bool LogEnabled(LogLevel level);

// Writes one line, whatever `message` holds, and never waits for whoever reads the log. Outside
// text should still go through Quote, to show where it ends.
void LogLine(LogLevel level, std::string_view message);

template <typename... Args>
void Log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) {
  if (LogEnabled(level)) LogLine(level, fmt::format(format, std::forward<Args>(args)...));
}

// How many lines this process has dropped because their reader did not keep up.
std::uint64_t DroppedLogLines();
// For a sink that has had to drop a line.
void CountDroppedLogLine();

// Lets an event through at most once per interval. Thread-safe.
class RateLimit {
 public:
  explicit RateLimit(Duration interval) : interval_(interval) {}

  bool Allow(Time now = Clock::now()) {
    Time next = next_.load();
    return now >= next && next_.compare_exchange_strong(next, now + interval_);
  }

 private:
  Duration interval_;
  std::atomic<Time> next_{Time::min()};
};

}  // namespace tensorferry::base
