#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "config/units.h"
#include "config/words.h"
#include "tensorferry/config.h"

// The kinds of value that a setting takes. Read refuses whatever is out of range, and Show gives
// text that Read turns back into the same value.
namespace tensorferry::config::kinds {

template <std::uint64_t kLeast = 0>
struct Size {
  static constexpr std::string_view kName = "SIZE";
  static std::uint64_t Read(std::string_view text) {
    const std::uint64_t bytes = ParseSize(text);
    if (bytes < kLeast) Expected("a size of at least " + ExactSize(kLeast), text);
    return bytes;
  }
  static std::string Show(std::uint64_t bytes) { return ExactSize(bytes); }
};

template <int kLeastMilliseconds = 0>
struct Interval {
  static constexpr std::string_view kName = "DURATION";
  static Duration Read(std::string_view text) {
    constexpr std::chrono::milliseconds kLeast(kLeastMilliseconds);
    const Duration duration = ParseDuration(text);
    if (duration < kLeast) Expected("a duration of at least " + ExactDuration(kLeast), text);
    return duration;
  }
  static std::string Show(Duration duration) { return ExactDuration(duration); }
};

// Another kind, or `auto`.
template <typename Kind>
struct OrAuto {
  using Value = std::optional<decltype(Kind::Read({}))>;
  static constexpr std::string_view kName = Kind::kName;
  static Value Read(std::string_view text) {
    if (text.empty() || Lowercase(text) == "auto") return std::nullopt;
    return Kind::Read(text);
  }
  static std::string Show(const Value& value) { return value ? Kind::Show(*value) : "auto"; }
};

struct PinBudget : Size<> {
  static std::uint64_t Read(std::string_view text) {
    return OrAuto<Size<>>::Read(text).value_or(kPinAll);
  }
  static std::string Show(std::uint64_t bytes) {
    return bytes == kPinAll ? "auto" : ExactSize(bytes);
  }
};

struct Bool {
  static constexpr std::string_view kName = "BOOL";
  static bool Read(std::string_view text);
  static std::string Show(bool value);
};

struct Directory {
  static constexpr std::string_view kName = "DIR";
  static std::string Read(std::string_view text);
  static std::string Show(const std::string& value) { return value; }
};

struct Group {
  static constexpr std::string_view kName = "NAME";
  static std::string Read(std::string_view text);
  static std::string Show(const std::string& value) { return value; }
};

// Text that is empty when it is `auto`.
struct TextOrAuto {
  static std::string Read(std::string_view text);
  static std::string Show(const std::string& value) { return value.empty() ? "auto" : value; }
};

// Text that is empty when it is `none` or `off`.
struct TextOrNone {
  static std::string Read(std::string_view text);
  static std::string Show(const std::string& value) { return value.empty() ? "none" : value; }
};

struct Device {
  static constexpr std::string_view kName = "INDEX";
  static std::optional<int> Read(std::string_view text);
  static std::string Show(std::optional<int> index);
};

struct Paths {
  static constexpr std::string_view kName = "LIST";
  static std::vector<Path> Read(std::string_view text);
  static std::string Show(const std::vector<Path>& paths);
};

struct ListOrAuto {
  static constexpr std::string_view kName = "LIST";
  static std::vector<std::string> Read(std::string_view text);
  static std::string Show(const std::vector<std::string>& words);
};

struct FullPolicy {
  static constexpr std::string_view kName = "POLICY";
  static OnFull Read(std::string_view text);
  static std::string Show(OnFull policy);
};

struct LaneName {
  static constexpr std::string_view kName = "LANE";
  static Lane Read(std::string_view text);
  static std::string Show(Lane lane);
};

struct Spin : Interval<> {
  static Duration Read(std::string_view text);
};

struct Threads {
  static constexpr std::string_view kName = "COUNT";
  static int Read(std::string_view text);
  static std::string Show(int count) { return std::to_string(count); }
};

struct Level {
  static constexpr std::string_view kName = "LEVEL";
  static LogLevel Read(std::string_view text);
  static std::string Show(LogLevel level);
};

struct Format {
  static constexpr std::string_view kName = "FORMAT";
  static LogFormat Read(std::string_view text);
  static std::string Show(LogFormat format);
};

}  // namespace tensorferry::config::kinds
