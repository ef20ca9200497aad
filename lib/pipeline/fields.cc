#include "pipeline/fields.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "base/words.h"

namespace tensorferry::pipeline {
namespace {

// Aliases can make a value hold itself, or a small file a huge value.
constexpr int kMostDepth = 8;
constexpr int kMostValues = 100'000;

nlohmann::json ScalarJson(const YAML::Node& scalar) {
  const std::string& text = scalar.Scalar();
  if (scalar.Tag() != "?") return text;  // It is quoted.
  if (const std::string word = base::Lowercase(text); word == "true" || word == "false")
    return word == "true";
  const std::string_view digits = std::string_view(text).substr(text.starts_with('+') ? 1 : 0);
  const char* const end = digits.data() + digits.size();
  if (digits.find_first_not_of("0123456789.eE+-") != std::string_view::npos) return text;
  std::int64_t whole = 0;
  if (const auto read = std::from_chars(digits.data(), end, whole); read.ptr == end) {
    return read.ec == std::errc() ? nlohmann::json(whole) : nlohmann::json(text);
  }
  double real = 0;
  const auto read = std::from_chars(digits.data(), end, real);
  return read.ptr == end && read.ec == std::errc() ? nlohmann::json(real) : nlohmann::json(text);
}

nlohmann::json ToJson(const Field& field, int depth, int& values) {
  if (depth > 4 * kMostDepth || ++values > kMostValues)
    field.Fail("it is too large, or holds itself");
  if (field.value().IsNull()) return nullptr;
  if (field.value().IsScalar()) return ScalarJson(field.value());
  auto json = field.value().IsMap() ? nlohmann::json::object() : nlohmann::json::array();
  for (const Field& part : field.value().IsMap() ? field.Entries() : field.Items()) {
    (json.is_object() ? json[part.key()] : json.emplace_back()) = ToJson(part, depth + 1, values);
  }
  return json;
}

}  // namespace

void Field::Fail(const std::string& problem) const {
  file_->Fail(at_, key_.empty() ? problem : fmt::format("{}: {}", base::Printable(key_), problem));
}

std::string Field::Text() const {
  if (!value_.IsScalar() && !value_.IsNull()) Fail("expected a single value");
  const std::string_view text = value_.IsNull() ? "" : base::Trim(value_.Scalar());
  if (text.empty()) Fail("expected a value");
  return std::string(text);
}

std::int64_t Field::Number(std::int64_t least, std::int64_t most) const {
  const std::string text = Text();
  std::int64_t number = 0;
  const auto read = std::from_chars(text.data(), text.data() + text.size(), number);
  if (read.ec != std::errc() || read.ptr != text.data() + text.size() || number < least ||
      number > most) {
    Fail(fmt::format("expected a whole number from {} to {}, not {}", least, most,
                     base::Quote(text)));
  }
  return number;
}

std::string Field::Json() const {
  int values = 0;
  try {
    return ToJson(*this, 0, values).dump();
  } catch (const nlohmann::json::exception&) {
    Fail("it is not UTF-8");
  }
}

base::YamlFile::Settings Field::Settings() const {
  if (!value_.IsMap() && !value_.IsNull()) Fail("expected lines of 'key: value'");
  return file_->ReadSettings(value_);
}

std::vector<Field> Field::Items() const {
  if (value_.IsMap()) Fail("expected a list, with '- ' before each item");
  if (value_.IsScalar()) return {*this};
  std::vector<Field> items;
  for (const YAML::Node& item : value_) items.emplace_back(*file_, key_, item.Mark(), item);
  return items;
}

std::vector<Field> Field::Entries() const { return Entries(0); }

std::vector<Field> Field::Entries(int depth) const {
  if (!value_.IsMap() && !value_.IsNull())
    Fail("expected lines of 'key: value', with a space after the colon");
  if (depth > kMostDepth) Fail("it merges itself");
  std::vector<Field> entries;
  std::vector<Field> merged;
  std::map<std::string, int> lines;
  for (const auto& entry : value_) {
    if (!entry.first.IsScalar())
      file_->Fail(entry.first.Mark(), "expected a name before the colon");
    const Field field(*file_, entry.first.Scalar(), entry.first.Mark(), entry.second);
    if (const auto [first, fresh] = lines.emplace(field.key(), field.line()); !fresh) {
      field.Fail(fmt::format("it is already set on line {}", first->second));
    }
    if (field.key() == "<<") {
      merged = field.Entries(depth + 1);
    } else {
      entries.push_back(field);
    }
  }
  for (const Field& field : merged) {
    if (!lines.contains(field.key())) entries.push_back(field);
  }
  return entries;
}

void Field::Read(std::initializer_list<Key> keys) const {
  for (const Field& entry : Entries()) {
    if (const auto* key = std::ranges::find(keys, entry.key(), &Key::name); key != keys.end()) {
      key->read(entry);
      continue;
    }
    std::vector<std::string_view> names;
    for (const Key& key : keys) names.push_back(key.name);
    entry.Fail(fmt::format("there is no such key here. The nearest is {}",
                           base::Nearest(entry.key(), names)));
  }
}

}  // namespace tensorferry::pipeline
