#include "config/setting_kinds.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <initializer_list>
#include <span>

#include "base/text.h"

namespace tensorferry {
namespace {

// Each enumerator's name, in its order.
using Names = std::span<const std::string_view>;
constexpr std::array<std::string_view, 2> kPolicyNames = {"spill", "wait"};
constexpr std::array<std::string_view, 2> kLaneNames = {"zeromq", "ring"};
constexpr std::array<std::string_view, 5> kLevelNames = {"debug", "info", "warning", "error",
                                                         "off"};
constexpr std::array<std::string_view, 2> kFormatNames = {"text", "json"};

template <typename Enum>
std::string_view NameOf(Enum value, Names names) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names[index] : "unknown";
}

template <typename Enum>
Enum Choose(std::string_view text, Names names) {
  const auto found = std::find(names.begin(), names.end(), config::Lowercase(text));
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  std::string choices(names.front());
  for (const std::string_view name : names.subspan(1)) {
    choices.append(name == names.back() ? " or " : ", ").append(name);
  }
  config::Expected(choices, text);
}

bool IsOneOf(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), config::Lowercase(text)) != words.end();
}

bool IsNone(std::string_view text) { return IsOneOf(text, {"", "none", "off", "false"}); }

// The words of a list, written with commas or as in YAML.
std::vector<std::string> SplitList(std::string_view text) {
  constexpr std::string_view kSeparators = ", []'\"";
  std::vector<std::string> words;
  for (std::size_t at = text.find_first_not_of(kSeparators); at != std::string_view::npos;) {
    const std::size_t end = text.find_first_of(kSeparators, at);
    words.emplace_back(text.substr(at, end - at));
    at = text.find_first_not_of(kSeparators, end);
  }
  return words;
}

// A NUL would cut a path short, and other control characters are never meant.
std::string OneLine(std::string_view text) {
  if (base::Printable(text) != text) config::Expected("one line of printable UTF-8", text);
  return std::string(text);
}

}  // namespace

std::string_view ToString(Path path) { return NameOf(path, kPathNames); }

namespace config::kinds {

bool Bool::Read(std::string_view text) {
  if (IsOneOf(text, {"true", "yes", "y", "on", "1"})) return true;
  if (IsOneOf(text, {"false", "no", "n", "off", "0"})) return false;
  Expected("true or false", text);
}

std::string Bool::Show(bool value) { return value ? "true" : "false"; }

std::string Directory::Read(std::string_view text) {
  if (text.empty()) Expected("a directory", text);
  return OneLine(text);
}

std::string Group::Read(std::string_view text) {
  if (text.empty() || text.size() > kKiB || text.find('/') != std::string_view::npos) {
    Expected("a name of 1 to 1024 bytes without a slash", text);
  }
  return OneLine(text);
}

std::string TextOrAuto::Read(std::string_view text) {
  return IsOneOf(text, {"auto", "none"}) ? "" : OneLine(text);
}

std::string TextOrNone::Read(std::string_view text) { return IsNone(text) ? "" : OneLine(text); }

std::optional<int> Device::Read(std::string_view text) {
  if (IsNone(text)) return std::nullopt;
  constexpr std::string_view kTorchPrefix = "cuda:";
  const auto digits = text.substr(text.starts_with(kTorchPrefix) ? kTorchPrefix.size() : 0);
  const char* const end = digits.data() + digits.size();
  int index = -1;
  if (std::from_chars(digits.data(), end, index).ptr != end || index < 0) {
    Expected("a device's index, such as 0, or none", text);
  }
  return index;
}

std::string Device::Show(std::optional<int> index) {
  return index ? std::to_string(*index) : "none";
}

std::vector<std::string> ListOrAuto::Read(std::string_view text) {
  return IsOneOf(text, {"auto"}) ? std::vector<std::string>() : SplitList(OneLine(text));
}

std::string ListOrAuto::Show(const std::vector<std::string>& words) {
  std::string text;
  for (const std::string& word : words) text.append(text.empty() ? "" : ",").append(word);
  return words.empty() ? "auto" : text;
}

std::vector<Path> Paths::Read(std::string_view text) {
  std::vector<Path> paths;
  for (const std::string& word : SplitList(text)) {
    const auto path = Choose<Path>(word, kPathNames);
    if (std::find(paths.begin(), paths.end(), path) == paths.end()) paths.push_back(path);
  }
  if (paths.empty()) Expected(fmt::format("at least one of {}", fmt::join(kPathNames, ", ")), text);
  return paths;
}

std::string Paths::Show(const std::vector<Path>& paths) {
  std::string text;
  for (const Path path : paths) text.append(text.empty() ? "" : ",").append(ToString(path));
  return text;
}

OnFull FullPolicy::Read(std::string_view text) { return Choose<OnFull>(text, kPolicyNames); }

std::string FullPolicy::Show(OnFull policy) { return std::string(NameOf(policy, kPolicyNames)); }

Lane LaneName::Read(std::string_view text) { return Choose<Lane>(text, kLaneNames); }

std::string LaneName::Show(Lane lane) { return std::string(NameOf(lane, kLaneNames)); }

Duration Spin::Read(std::string_view text) {
  const Duration spin = Interval::Read(text);
  if (spin > std::chrono::milliseconds(10)) Expected("a duration of at most 10ms", text);
  return spin;
}

int Threads::Read(std::string_view text) {
  const char* const end = text.data() + text.size();
  int count = 0;
  if (std::from_chars(text.data(), end, count).ptr != end || count < 1 || count > 16) {
    Expected("a whole number from 1 to 16", text);
  }
  return count;
}

LogLevel Level::Read(std::string_view text) {
  return IsOneOf(text, {"warn"}) ? LogLevel::kWarning : Choose<LogLevel>(text, kLevelNames);
}

std::string Level::Show(LogLevel level) { return std::string(NameOf(level, kLevelNames)); }

LogFormat Format::Read(std::string_view text) { return Choose<LogFormat>(text, kFormatNames); }

std::string Format::Show(LogFormat format) { return std::string(NameOf(format, kFormatNames)); }

}  // namespace config::kinds
}  // namespace tensorferry
