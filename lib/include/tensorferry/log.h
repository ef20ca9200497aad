#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "tensorferry/export.h"

namespace tensorferry {

enum class LogLevel : std::uint8_t { kDebug, kInfo, kWarning, kError, kOff };
enum class LogFormat : std::uint8_t { kText, kJson };

// The library has one logger of its own, which writes text to stderr from kInfo up.
TENSORFERRY_API void SetLogLevel(LogLevel level);
TENSORFERRY_API void SetLogFormat(LogFormat format);

// Sends each line to `sink` instead of stderr; nullptr restores stderr. The sink is called on the
// library's threads, with its locks held: it must be quick and must not call the library.
using LogSink = std::function<void(LogLevel level, std::string_view message)>;
TENSORFERRY_API void SetLogSink(LogSink sink);

}  // namespace tensorferry
