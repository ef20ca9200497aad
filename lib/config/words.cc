#include "config/words.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::config {
namespace {

std::string Fold(std::string_view text) {
  constexpr std::size_t kMostBytes = 64;
  std::string folded = Lowercase(text.substr(0, kMostBytes));
  std::erase_if(folded, [](char c) { return c == '.' || c == '-' || c == '_'; });
  return folded;
}

// Dropping or adding a character costs 1, so changing one costs 2.
std::size_t EditDistance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t cost = c == to[i - 1] ? diagonal : std::min(row[i], row[i - 1]) + 1;
      diagonal = std::exchange(row[i], cost);
    }
  }
  return row.back();
}

}  // namespace

std::string_view Trim(std::string_view text) {
  constexpr std::array<std::string_view, 6> kSpaces = {" ", "\t", "\r", "\n", "\u00a0", "\u202f"};
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view space : kSpaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

std::string Lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

std::string_view Nearest(std::string_view typed, std::span<const std::string_view> candidates) {
  const std::string folded = Fold(typed);
  // The distance is divided by both lengths. Otherwise the shortest candidate would be near to
  // everything.
  const auto distance = [&](std::string_view candidate) {
    const std::string other = Fold(candidate);
    return static_cast<double>(EditDistance(folded, other)) /
           static_cast<double>(folded.size() + other.size() + 1);
  };
  return *std::min_element(candidates.begin(), candidates.end(),
                           [&](auto a, auto b) { return distance(a) < distance(b); });
}

void Expected(std::string_view what, std::string_view found) {
  throw ConfigError(fmt::format("expected {}, not {}", what,
                                found.empty() ? "an empty value" : base::Quote(found)));
}

}  // namespace tensorferry::config
