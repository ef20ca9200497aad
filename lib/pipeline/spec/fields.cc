#include "pipeline/spec/fields.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <map>

#include "base/text.h"
#include "config/words.h"

namespace tensorferry::pipeline {

void Field::Fail(const std::string& problem) const {
  file_->Fail(at_,
              key().empty() ? problem : fmt::format("{}: {}", base::Printable(key()), problem));
}

std::string Field::Text() const {
  if (!value_.IsScalar() && !value_.IsNull()) Fail("expected a single value");
  const std::string_view text = value_.IsNull() ? "" : config::Trim(value_.Scalar());
  if (text.empty()) Fail("expected a value");
  return config::WithPlainSpaces(text);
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

config::YamlFile::Settings Field::Settings() const {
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

std::vector<Field> Field::Entries() const {
  return Entries([](const Field& key) {
    if (!key.value().IsScalar()) key.Fail("expected a name before the colon");
    return key.value().Scalar();
  });
}

std::vector<Field> Field::Entries(const std::function<std::string(const Field&)>& identity) const {
  if (!value_.IsMap() && !value_.IsNull())
    Fail("expected lines of 'key: value', with a space after the colon");
  const auto identify = [&](const YAML::Node& key) {
    return identity(Field(*file_, key, key.Mark(), key));
  };
  std::vector<Field> entries;
  std::map<std::string, int> lines;
  for (const auto& [key, value] : file_->Entries(value_, identify)) {
    const Field& field = entries.emplace_back(*file_, key, key.Mark(), value);
    if (const auto [first, fresh] = lines.emplace(identify(key), field.line()); !fresh) {
      field.Fail(fmt::format("it is already set on line {}", first->second));
    }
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
                           config::Nearest(entry.key(), names)));
  }
}

}  // namespace tensorferry::pipeline
