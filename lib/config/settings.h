#pragma once

#include <span>
#include <string>
#include <string_view>

#include "tensorferry/config.h"

// The one table of settings. Flags, variables, files, --help and docs/settings.md all come from it.
namespace tensorferry::config {

struct Setting {
  std::string_view key;         // "arena.max"
  std::string_view value_name;  // "SIZE", "DURATION", "BOOL" and so on.
  std::string_view help;        // Whole sentences, without the default.

  // Throws a ConfigError that says what was expected, and then changes nothing. Config::Set also
  // names the key.
  void (*read)(std::string_view value, Config& config);
  std::string (*show)(const Config& config);
};

inline constexpr std::string_view kVariablePrefix = "TENSORFERRY_";
// Names the interpreter for Python stages.
inline constexpr const char* kPythonVariable = "TENSORFERRY_PYTHON";

std::span<const Setting> Settings();

// nullptr if there is none.
const Setting* FindSetting(std::string_view key);
// The one that a mistyped key most likely meant.
const Setting& NearestSetting(std::string_view key);

std::string FlagName(const Setting& setting);      // "--arena-max"
std::string VariableName(const Setting& setting);  // "TENSORFERRY_ARENA_MAX"

// The value in `config`, as text that Config::Set reads back.
std::string Show(const Setting& setting, const Config& config);

}  // namespace tensorferry::config
