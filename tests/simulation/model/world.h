#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <string_view>
#include <utility>

#include "base/clock.h"

namespace tensorferry::simulation {

using base::Time;
using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

// How often each situation has come about.
using Tally = std::map<std::string_view, std::uint64_t>;

// The time, the chance and the verdict of one run.
class World {
 public:
  using Event = std::function<void()>;

  World(std::uint64_t seed, bool trace, Tally& tally)
      : random_(seed), trace_(trace), tally_(tally) {}

  // The standard distributions differ between libraries, and a seed must replay anywhere.
  std::uint64_t Below(std::uint64_t bound) { return random_() % bound; }
  bool Percent(std::uint64_t chance) { return Below(100) < chance; }
  Duration UpTo(Duration longest) { return Duration(1 + Below(longest.count())); }
  template <typename List>
  auto& Pick(List& list) {
    return list[Below(list.size())];
  }

  Time now() const { return now_; }
  // Events of one time run in the order given.
  void At(Time when, Event event);
  // Stops early at a failure.
  void RunFor(Duration span);
  // Drops every event, now and from here on.
  void Stop();

  void Count(std::string_view situation) { ++tally_[situation]; }

  bool tracing() const { return trace_; }
  template <typename... Args>
  void Trace(fmt::format_string<Args...> format, Args&&... args) const {
    if (trace_) Print(fmt::format(format, std::forward<Args>(args)...));
  }

  // Keeps the first failure. It does not throw, since destructors check too.
  template <typename... Args>
  void Require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
    if (condition || !failure_.empty()) return;
    failure_ = fmt::format(format, std::forward<Args>(args)...);
    Trace("FAILED: {}", failure_);
  }
  const std::string& failure() const { return failure_; }

 private:
  void Print(std::string_view line) const;

  std::mt19937_64 random_;
  const bool trace_;
  Tally& tally_;
  Time now_;
  std::multimap<Time, Event> events_;
  bool stopped_ = false;
  std::string failure_;
};

// Gives times of arrival that keep the order of departure.
class OrderedDelay {
 public:
  Time Next(World& world, Duration longest_delay) {
    return last_ = std::max(last_, world.now() + world.UpTo(longest_delay));
  }

 private:
  Time last_;
};

}  // namespace tensorferry::simulation
