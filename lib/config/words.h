#pragma once

#include <span>
#include <string>
#include <string_view>

// Reading what a person typed. Nothing here depends on the locale.
namespace tensorferry::config {

// Without white space at either end, no-break spaces included.
std::string_view Trim(std::string_view text);

std::string Lowercase(std::string_view text);

// The candidate that `typed` most likely meant. Case and the separators . - _ make no difference.
// `candidates` must not be empty.
std::string_view Nearest(std::string_view typed, std::span<const std::string_view> candidates);

// Throws the ConfigError "expected <what>, not '<found>'".
[[noreturn]] void Expected(std::string_view what, std::string_view found);

}  // namespace tensorferry::config
