#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tensorferry/config.h"

namespace tensorferry::base {

// `text` as one printable line of valid UTF-8: control characters, line separators, direction
// overrides and malformed bytes become \xNN.
std::string Printable(std::string_view text);

// Like Printable, with backslashes doubled, so that different texts stay different.
std::string Escape(std::string_view text);

// Like Escape, in single quotes and cut at 200 bytes. Use it for all outside text in errors and
// logs.
std::string Quote(std::string_view text);

std::string FormatBytes(std::uint64_t bytes);   // "64 MiB", "1.5 GiB", "12 B"
std::string FormatDuration(Duration duration);  // "30s", "250ms"
std::string FormatErrno(int error);             // "ENOSPC (No space left on device)"

}  // namespace tensorferry::base
