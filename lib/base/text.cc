#include "base/text.h"

#include <fmt/core.h>

#include <array>
#include <cstring>
#include <system_error>

#include "base/clock.h"

namespace tensorferry::base {
namespace {

// The length of the printable character that starts `text`, or 0 if there is none.
std::size_t PrintableLength(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const std::size_t length = lead < 0xe0 ? 2 : (lead < 0xf0 ? 3 : 4);
  if (text.size() < length) return 0;
  std::uint32_t code = lead & (0x7fU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xc0U) != 0x80) return 0;
    code = (code << 6U) | (next & 0x3fU);
  }
  // Below these a sequence is overlong, or a C1 control.
  constexpr std::array<std::uint32_t, 5> kLeast = {0, 0, 0xa0, 0x800, 0x10000};
  const bool malformed = code < kLeast[length] || code > 0x10ffff || (code >> 11U) == 0x1b;
  const bool moves_text = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return malformed || moves_text ? 0 : length;
}

std::string EscapeWith(std::string_view text, std::string_view backslashed) {
  std::string out;
  out.reserve(text.size());
  while (!text.empty()) {
    const std::size_t length = PrintableLength(text);
    if (length == 0) {
      out += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
      text.remove_prefix(1);
      continue;
    }
    if (backslashed.find(text[0]) != std::string_view::npos) out += '\\';
    out += text.substr(0, length);
    text.remove_prefix(length);
  }
  return out;
}

}  // namespace

std::string Printable(std::string_view text) { return EscapeWith(text, ""); }

std::string Escape(std::string_view text) { return EscapeWith(text, "\\"); }

std::string Quote(std::string_view text) {
  constexpr std::size_t kMostBytes = 200;
  return fmt::format("'{}'{}", EscapeWith(text.substr(0, kMostBytes), "\\'"),
                     text.size() > kMostBytes ? "..." : "");
}

std::string FormatBytes(std::uint64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  std::size_t unit = 0;
  std::uint64_t scale = 1;
  for (; bytes / scale >= 1024; scale *= 1024) ++unit;
  return fmt::format("{:.4g} {}", static_cast<double>(bytes) / static_cast<double>(scale),
                     kUnits[unit]);
}

std::string FormatDuration(Duration duration) {
  const double seconds = Seconds(duration);
  if (seconds > 0 && seconds < 1) return fmt::format("{:.4g}ms", seconds * 1000);
  return fmt::format("{:.6g}s", seconds);
}

std::string FormatErrno(int error) {
  const char* name = strerrorname_np(error);
  return fmt::format("{} ({})", name != nullptr ? name : std::to_string(error),
                     std::generic_category().message(error));
}

}  // namespace tensorferry::base
