#include "pipeline/spec/options.h"

#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/text.h"
#include "pipeline/spec/scalars.h"

namespace tensorferry::pipeline {
namespace {

constexpr std::string_view kStandardTag = "tag:yaml.org,2002:";

enum class Reader : std::uint8_t { kProgram, kPython };

std::string JsonText(const Field& field, const std::string& text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::exception&) {
    // yaml-cpp turns those two escapes into single bytes.
    field.Fail(
        R"(it is not UTF-8. Save the file as UTF-8, and write \u00a0 for \_ and \u0085 for \N)");
  }
}

// "str" for !!str, and so on. Quotes count as that, and a value without a tag gives "".
std::string TypeOf(const Field& field) {
  const std::string& tag = field.value().Tag();
  if (tag.empty() || tag == "?") return "";
  if (tag == "!") return field.value().IsScalar() ? "str" : "";
  return tag.starts_with(kStandardTag) ? tag.substr(kStandardTag.size()) : tag;
}

[[noreturn]] void RefuseTag(const Field& field) {
  const std::string type = TypeOf(field);
  field.Fail(fmt::format("the tag {} is not one that options can have here. Remove it",
                         base::Quote(type.starts_with('!') ? type : "!!" + type)));
}

Scalar ReadScalar(const Field& field) {
  using Kind = Scalar::Kind;
  if (field.value().IsNull()) return {Kind::kNull, "null"};
  const std::string text = field.ExactText();
  const std::string type = TypeOf(field);
  if (type == "str") return {Kind::kText, text};
  if (type == "null") return {Kind::kNull, "null"};
  if (const std::optional<bool> truth = ReadBoolWord(text); truth && type == "bool")
    return {Kind::kBool, *truth ? "true" : "false"};
  Scalar scalar;
  try {
    scalar = ResolveScalar(text);
  } catch (const ConfigError& error) {
    field.Fail(error.what());
  }
  if (type == "float" && scalar.kind == Kind::kInteger) return {Kind::kFloat, scalar.text + ".0"};
  if (type.empty() || (type == "int" && scalar.kind == Kind::kInteger) ||
      (type == "float" && scalar.kind == Kind::kFloat)) {
    return scalar;
  }
  RefuseTag(field);
}

std::string ScalarJson(const Field& field, const Scalar& scalar) {
  return scalar.kind == Scalar::Kind::kText ? JsonText(field, scalar.text) : scalar.text;
}

// The name of an option is never true or false, so `on` is a word there.
Scalar ReadKey(const Field& key, bool is_name) {
  if (key.value().IsMap() || key.value().IsSequence())
    key.Fail("expected a single value before the colon");
  const std::string& text = key.value().Scalar();
  if (is_name && ReadBoolWord(text)) return {Scalar::Kind::kText, text};
  return ReadScalar(key);
}

// In Python, 1, 1.0 and true are one key.
std::string PythonKeyIdentity(const Scalar& key) {
  if (key.kind == Scalar::Kind::kText) return "'" + key.text;
  if (key.kind == Scalar::Kind::kBool) return key.text == "true" ? "1" : "0";
  if (key.kind != Scalar::Kind::kFloat || !IsFinite(key)) return key.text;
  const auto number = nlohmann::json::parse(key.text).get<double>();
  return number == std::trunc(number) ? fmt::format("{:.0f}", number + 0.0) : key.text;
}

void AppendJson(const Field& field, Reader reader, std::string& json);

void AppendMapping(const Field& field, Reader reader, std::string& json, bool has_names) {
  const auto identity = [&](const Field& key) {
    return PythonKeyIdentity(ReadKey(key, has_names));
  };
  const char* separator = "";
  json += '{';
  for (const Field& entry : reader == Reader::kPython ? field.Entries(identity) : field.Entries()) {
    const std::string key = reader == Reader::kPython
                                ? ScalarJson(entry, ReadKey(entry.KeyField(), has_names))
                                : entry.KeyField().ExactText();
    json.append(std::exchange(separator, ",")).append(JsonText(entry, key)).append(":");
    AppendJson(entry, reader, json);
  }
  json += '}';
}

void AppendJson(const Field& field, Reader reader, std::string& json) {
  const YAML::Node& value = field.value();
  if (value.IsScalar() || value.IsNull()) {
    const Scalar scalar = ReadScalar(field);
    const bool is_beyond_json = reader == Reader::kProgram && !IsFinite(scalar);
    json += is_beyond_json ? JsonText(field, value.Scalar()) : ScalarJson(field, scalar);
    return;
  }
  if (const std::string type = TypeOf(field);
      !type.empty() && type != (value.IsMap() ? "map" : "seq"))
    RefuseTag(field);
  if (value.IsMap()) return AppendMapping(field, reader, json, false);
  const char* separator = "";
  json += '[';
  for (const Field& item : field.Items()) {
    json += std::exchange(separator, ",");
    AppendJson(item, reader, json);
  }
  json += ']';
}

}  // namespace

StageOptions ProgramOptions(const Field& options) {
  StageOptions texts;
  for (const Field& option : options.Entries()) {
    std::string& text = texts[option.key()];
    if (option.value().IsScalar()) {
      text = option.ExactText();
      JsonText(option, text);  // It must be UTF-8.
    } else {
      AppendJson(option, Reader::kProgram, text);
    }
  }
  return texts;
}

std::string PythonOptions(const Field& options) {
  std::string json;
  AppendMapping(options, Reader::kPython, json, true);
  return json;
}

}  // namespace tensorferry::pipeline
