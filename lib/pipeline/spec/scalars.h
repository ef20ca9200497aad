#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// What a YAML value without quotes means. yaml-cpp leaves that to its caller.
namespace tensorferry::pipeline {

struct Scalar {
  enum class Kind : std::uint8_t { kNull, kBool, kInteger, kFloat, kText };

  Kind kind = Kind::kText;
  std::string text;  // A text itself. Anything else as JSON, or Infinity, -Infinity or NaN.
};

bool IsFinite(const Scalar& scalar);

// For true, false, yes, no, on and off, in any case.
std::optional<bool> ReadBoolWord(std::string_view text);

// Throws ConfigError, with the ways to write it, if YAML 1.1 and 1.2 read `text` differently and
// its writer could have meant either.
Scalar ResolveScalar(const std::string& text);

}  // namespace tensorferry::pipeline
