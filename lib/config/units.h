#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tensorferry/config.h"

// Sizes and durations as people type them; docs/settings.md lists the forms. The parsers throw a
// ConfigError that says what was expected.
namespace tensorferry::config {

std::uint64_t ParseSize(std::string_view text);
Duration ParseDuration(std::string_view text);

// Text that the parsers read back to the very same value. For messages, see base/text.h.
std::string ExactSize(std::uint64_t bytes);
std::string ExactDuration(Duration duration);

}  // namespace tensorferry::config
