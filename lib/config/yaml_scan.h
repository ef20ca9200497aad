#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "tensorferry/config.h"

namespace tensorferry::config {

// What one file may grow to in memory, and what each value counts for besides its text.
inline constexpr std::uint64_t kYamlBudget = 16 * kMiB;
inline constexpr std::uint64_t kYamlValueBytes = 16;

struct YamlScan {
  // The size of the values, with each alias counted as a copy of what it names.
  std::uint64_t bytes = 0;
  // Equal for two texts that differ only in what is quoted or in a block, and in no-break spaces in
  // place of spaces inside other values.
  std::string outline;
  // yaml-cpp drops line ends where empty lines come before a closing quote, or end a block after
  // `>+`. This maps the position of each such value to the number of line ends that it should have.
  std::map<int, std::size_t> final_line_ends;
};

inline bool IsUtf16Or32(std::string_view text) { return text.find('\0') != std::string_view::npos; }

// Counts the line ends in the white space at the end of `text`.
std::size_t CountFinalLineEnds(std::string_view text);

// Measures a text without building its values, in a time that does not depend on its aliases.
// Throws YAML::RepresentationException if it is over the budget, is nested too deeply, holds itself
// or has a second document, and YAML::ParserException if it is not YAML.
YamlScan ScanYaml(const std::string& text);

}  // namespace tensorferry::config
