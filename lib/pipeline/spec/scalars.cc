#include "pipeline/spec/scalars.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "base/text.h"
#include "config/words.h"
#include "tensorferry/error.h"

namespace tensorferry::pipeline {
namespace {

constexpr std::string_view kDecimalDigits = "0123456789";
constexpr std::size_t kMostDigits = 4300;  // Python converts no more.

[[noreturn]] void RefuseAmbiguous(const std::string& text, std::string_view meaning,
                                  std::string_view spelling) {
  throw ConfigError(fmt::format("{0} could be {1} or text. Write {2}, or {0} with the quotes",
                                base::Quote(text), meaning, spelling));
}

bool HasOnly(std::string_view text, std::string_view characters) {
  return !text.empty() && text.find_first_not_of(characters) == std::string_view::npos;
}

// YAML's words are in small letters, in capitals, or begin with a capital.
bool HasYamlCase(std::string_view word) {
  const auto is_small = [](char c) { return c >= 'a'; };
  return std::ranges::all_of(word.substr(1), is_small) || std::ranges::none_of(word, is_small);
}

// As in 1_000_000, and not as in 2024_01_15.
bool IsGroupedInThousands(std::string_view digits) {
  for (std::size_t i = 0; i < digits.size(); ++i) {
    if ((digits[i] == '_') != ((digits.size() - i) % 4 == 0)) return false;
  }
  return !digits.starts_with('0');
}

// A number without its sign and underscores, and how it was written.
struct Numeral {
  const std::string& written;
  std::string_view sign;  // "-" or nothing.
  std::string_view magnitude;
  std::string digits;
};

Scalar IntegerScalar(const Numeral& numeral, std::string_view decimal) {
  return {Scalar::Kind::kInteger, fmt::format("{}{}", decimal == "0" ? "" : numeral.sign, decimal)};
}

// 0x1F, 0b101 or 0o17.
std::optional<Scalar> ReadPrefixed(const Numeral& numeral) {
  const std::string_view prefix = numeral.magnitude.substr(0, 2);
  if (prefix != "0x" && prefix != "0b" && prefix != "0o") return std::nullopt;
  const int base = prefix == "0x" ? 16 : (prefix == "0o" ? 8 : 2);
  const char* const end = numeral.digits.data() + numeral.digits.size();
  std::uint64_t number = 0;
  const auto read = std::from_chars(numeral.digits.data() + prefix.size(), end, number, base);
  if (read.ptr != end || read.ec == std::errc::invalid_argument) return std::nullopt;
  if (read.ec != std::errc()) RefuseAmbiguous(numeral.written, "a number", "it in decimal");
  Scalar scalar = IntegerScalar(numeral, std::to_string(number));
  if (base == 8) RefuseAmbiguous(numeral.written, "an octal number", scalar.text);
  return scalar;
}

std::optional<Scalar> ReadDecimal(const Numeral& numeral) {
  const std::string_view digits = numeral.digits;
  if (!HasOnly(digits, kDecimalDigits) || numeral.magnitude.starts_with('_')) return std::nullopt;
  const std::string_view decimal =
      digits.substr(std::min(digits.find_first_not_of('0'), digits.size() - 1));
  if (decimal.size() > kMostDigits) RefuseAmbiguous(numeral.written, "a number", "fewer digits");
  Scalar scalar = IntegerScalar(numeral, decimal);
  // Up to 07, octal and decimal agree.
  if (digits.starts_with('0') && (decimal.size() > 1 || decimal > "7"))
    RefuseAmbiguous(numeral.written, "a decimal number, an octal one",
                    "a number without a leading 0");
  if (digits != numeral.magnitude && !IsGroupedInThousands(numeral.magnitude))
    RefuseAmbiguous(numeral.written, "a number", scalar.text);
  return scalar;
}

std::optional<Scalar> ReadFloat(const Numeral& numeral) {
  const std::string_view magnitude = numeral.magnitude;
  const auto signed_float = [&](std::string_view text) {
    return Scalar{Scalar::Kind::kFloat, fmt::format("{}{}", numeral.sign, text)};
  };
  if (magnitude == ".inf" || magnitude == ".Inf" || magnitude == ".INF")
    return signed_float("Infinity");
  if (numeral.written == ".nan" || numeral.written == ".NaN" || numeral.written == ".NAN")
    return signed_float("NaN");
  if (magnitude.find_first_of("0123456789.") != 0 || magnitude.starts_with("._"))
    return std::nullopt;

  const char* const end = numeral.digits.data() + numeral.digits.size();
  double number = 0;
  const auto read = std::from_chars(numeral.digits.data(), end, number);
  if (!HasOnly(numeral.digits, "0123456789.eE+-") || read.ptr != end) return std::nullopt;
  // Only YAML 1.1 has underscores in numbers, and it needs a point and a sign for the exponent.
  const std::size_t point = magnitude.find('.');
  const std::string_view exponent =
      magnitude.substr(std::min(magnitude.find_first_of("eE"), magnitude.size()));
  const bool is_in_both = point != std::string_view::npos &&
                          exponent.find('_') == std::string_view::npos &&
                          (exponent.empty() || exponent.find_first_of("+-") == 1);
  const bool has_underscores = numeral.digits != magnitude;
  if (!is_in_both && (has_underscores || read.ec != std::errc())) return std::nullopt;
  if (read.ec != std::errc())
    RefuseAmbiguous(numeral.written, "a number that no float holds", ".inf or 0.0");
  std::string shortest = fmt::format("{}", number);
  if (HasOnly(shortest, kDecimalDigits)) shortest += ".0";
  Scalar scalar = signed_float(shortest);
  if (has_underscores && !IsGroupedInThousands(magnitude.substr(0, point)))
    RefuseAmbiguous(numeral.written, "a number", scalar.text);
  return scalar;
}

}  // namespace

bool IsFinite(const Scalar& scalar) {
  return scalar.kind != Scalar::Kind::kFloat ||
         (scalar.text != "NaN" && !scalar.text.ends_with("Infinity"));
}

std::optional<bool> ReadBoolWord(std::string_view text) {
  const std::string word = config::Lowercase(text.substr(0, 6));
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

Scalar ResolveScalar(const std::string& text) {
  if (const std::optional<bool> truth = ReadBoolWord(text)) {
    const std::string spelling = *truth ? "true" : "false";
    const bool is_standard = config::Lowercase(text) == spelling;
    if (is_standard && HasYamlCase(text)) return {Scalar::Kind::kBool, spelling};
    if (is_standard || HasYamlCase(text)) RefuseAmbiguous(text, spelling, spelling);
  }
  const bool has_sign = text.starts_with('-') || text.starts_with('+');
  Numeral numeral{text, text.starts_with('-') ? "-" : "",
                  std::string_view(text).substr(has_sign ? 1 : 0)};
  numeral.digits = numeral.magnitude;
  std::erase(numeral.digits, '_');
  for (const auto read : {ReadPrefixed, ReadDecimal, ReadFloat}) {
    if (std::optional<Scalar> number = read(numeral)) return std::move(*number);
  }
  return {Scalar::Kind::kText, text};
}

}  // namespace tensorferry::pipeline
