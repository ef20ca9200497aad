#include "config/units.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <optional>

#include "config/words.h"

namespace tensorferry::config {
namespace {

// Holds every 64-bit integer exactly.
using Number = long double;
static_assert(std::numeric_limits<Number>::digits >= 64);

constexpr std::string_view kDigits = "0123456789";

// Removes the number that starts `text`, and the space after it. No sign, "inf" or "nan".
std::optional<Number> TakeNumber(std::string_view& text) {
  if (text.empty() || (text[0] != '.' && kDigits.find(text[0]) == std::string_view::npos)) {
    return std::nullopt;
  }
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc()) return std::nullopt;
  text = Trim(text.substr(static_cast<std::size_t>(end - text.data())));
  return number;
}

// YAML and Python let underscores group digits.
std::string Ungrouped(std::string_view text) {
  std::string plain(Trim(text));
  std::erase(plain, '_');
  return plain;
}

std::optional<Number> BytesIn(std::string_view unit) {
  const std::string lower = Lowercase(unit);
  if (lower.empty() || lower == "b" || lower == "byte" || lower == "bytes") return 1;
  const std::size_t prefix = std::string_view("kmgtp").find(lower[0]);
  if (prefix == std::string_view::npos) return std::nullopt;
  const std::string rest = lower.substr(1);
  const bool as_docker = rest.empty() && unit == lower;
  const bool binary = rest == "i" || rest == "ib" || as_docker;
  if (!binary && !rest.empty() && rest != "b") return std::nullopt;
  Number bytes = 1;
  for (std::size_t i = 0; i <= prefix; ++i) bytes *= binary ? 1024 : 1000;
  return bytes;
}

std::optional<Duration> TimeIn(std::string_view unit) {
  struct Unit {
    Duration length;
    std::array<std::string_view, 5> names;
  };
  static constexpr std::array<Unit, 7> kUnits = {{
      {std::chrono::nanoseconds(1), {"ns"}},
      {std::chrono::microseconds(1), {"us", "\u00b5s", "\u03bcs"}},
      {std::chrono::milliseconds(1), {"ms", "msec", "millisecond", "milliseconds"}},
      {std::chrono::seconds(1), {"s", "sec", "secs", "second", "seconds"}},
      {std::chrono::minutes(1), {"m", "min", "mins", "minute", "minutes"}},
      {std::chrono::hours(1), {"h", "hr", "hrs", "hour", "hours"}},
      {std::chrono::days(1), {"d", "day", "days"}},
  }};
  if (unit.empty()) return std::nullopt;
  const std::string lower = Lowercase(unit);
  for (const auto& [length, names] : kUnits) {
    if (std::find(names.begin(), names.end(), lower) != names.end()) return length;
  }
  return std::nullopt;
}

// "1m30s", or a lone number of seconds.
std::optional<Number> Nanoseconds(std::string_view text) {
  Number total = 0;
  std::optional<Duration> previous;
  do {
    const auto count = TakeNumber(text);
    if (!count) return std::nullopt;
    const std::string_view name = text.substr(0, text.find_first_of(kDigits));
    text.remove_prefix(name.size());
    const auto unit = TimeIn(name.empty() && text.empty() && !previous ? "s" : Trim(name));
    if (!unit || (previous && *unit >= *previous)) return std::nullopt;
    total += *count * static_cast<Number>(unit->count());
    previous = unit;
  } while (!text.empty());
  return std::round(total);
}

}  // namespace

std::uint64_t ParseSize(std::string_view text) {
  const std::string plain = Ungrouped(text);
  std::string_view rest = plain;
  const auto count = TakeNumber(rest);
  const auto unit = BytesIn(rest);
  if (!count || !unit) Expected("a size such as 256MiB, 1.5GB or 1048576", text);
  const Number bytes = std::round(*count * *unit);
  if (*unit == 1 && bytes != *count) Expected("a whole number of bytes, or a unit", text);
  if (bytes > static_cast<Number>(std::numeric_limits<std::int64_t>::max())) {
    Expected("a size under 8192PiB", text);
  }
  return static_cast<std::uint64_t>(bytes);
}

Duration ParseDuration(std::string_view text) {
  const auto nanoseconds = Nanoseconds(Ungrouped(text));
  if (!nanoseconds) Expected("a duration such as 30s, 250ms or 1m30s", text);
  if (*nanoseconds > static_cast<Number>(Duration::max().count())) {
    Expected("a duration under 292 years", text);
  }
  return Duration(static_cast<Duration::rep>(*nanoseconds));
}

std::string ExactSize(std::uint64_t bytes) {
  constexpr std::array kUnits = {"", "KiB", "MiB", "GiB", "TiB", "PiB"};
  std::size_t unit = 0;
  for (; bytes != 0 && bytes % 1024 == 0 && unit + 1 < kUnits.size(); bytes /= 1024) ++unit;
  return fmt::format("{}{}", bytes, kUnits[unit]);
}

std::string ExactDuration(Duration duration) {
  constexpr std::array kUnits = {"ns", "us", "ms", "s"};
  std::size_t unit = 0;
  auto count = duration.count();
  for (; count % 1000 == 0 && unit + 1 < kUnits.size(); count /= 1000) ++unit;
  return fmt::format("{}{}", count, kUnits[unit]);
}

}  // namespace tensorferry::config
