#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Reading the text that the kernel offers under /proc and /sys.
namespace tensorferry::io {

// Empty if the file cannot be read.
std::string ReadText(const std::string& path);

// The non-empty parts.
std::vector<std::string_view> Split(std::string_view text, char separator);

// The number that `text` starts with, after any blanks.
std::optional<std::uint64_t> LeadingNumber(std::string_view text);

// The number on the line "<key> <number>", in bytes where the line says kB.
std::optional<std::uint64_t> Field(std::string_view text, std::string_view key);

}  // namespace tensorferry::io
