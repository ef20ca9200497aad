#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tensorferry/config.h"

namespace tensorferry::base {

// `text` as one printable line of valid UTF-8: control characters, line separators, direction
// overrides and malformed bytes become \xNN.
std::string Printable(std::string_view text);

// Printable, with backslashes doubled, so that different texts stay different.
std::string Escape(std::string_view text);

// Escape in single quotes, cut at 200 bytes. All outside text enters errors and logs this way.
std::string Quote(std::string_view text);

std::string FormatBytes(std::uint64_t bytes);   // "64 MiB", "1.5 GiB", "12 B"
std::string FormatDuration(Duration duration);  // "30s", "250ms"
std::string FormatErrno(int error);             // "ENOSPC (No space left on device)"

}  // namespace tensorferry::base
