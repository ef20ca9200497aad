#include "io/kernel_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "io/fd.h"
#include "tensorferry/config.h"

namespace tensorferry::io {
namespace {
constexpr std::string_view kBlanks = " \t";
}  // namespace

std::string ReadText(const std::string& path) {
  const io::Fd file = io::Fd::Open([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC); });
  std::string text;
  std::array<char, 4096> buffer{};
  while (file) {
    const ssize_t count = TEMP_FAILURE_RETRY(::read(file.get(), buffer.data(), buffer.size()));
    if (count <= 0) break;
    text.append(buffer.data(), static_cast<std::size_t>(count));
  }
  return text;
}

std::vector<std::string_view> Split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const std::string_view part = text.substr(0, text.find(separator));
    if (!part.empty()) parts.push_back(part);
    text.remove_prefix(std::min(part.size() + 1, text.size()));
  }
  return parts;
}

std::optional<std::uint64_t> LeadingNumber(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  std::uint64_t number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) {
    return std::nullopt;
  }
  return number;
}

std::optional<std::uint64_t> Field(std::string_view text, std::string_view key) {
  for (const std::string_view line : Split(text, '\n')) {
    if (line.substr(0, line.find_first_of(kBlanks)) != key) continue;
    const auto number = LeadingNumber(line.substr(key.size()));
    return number && line.ends_with(" kB") ? *number * kKiB : number;
  }
  return std::nullopt;
}

}  // namespace tensorferry::io
