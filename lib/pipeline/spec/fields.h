#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "config/yaml_file.h"
#include "tensorferry/error.h"

namespace tensorferry::pipeline {

// A value in a YAML file, with the key and the line that errors name. Reading it as the wrong kind
// of thing throws ConfigError.
class Field {
 public:
  // `key` is null for the whole file. An item has the key of its list.
  Field(const config::YamlFile& file, const YAML::Node& key, const YAML::Mark& at,
        const YAML::Node& value)
      : file_(&file), key_(key), at_(at), value_(value) {}

  const std::string& key() const { return key_.Scalar(); }
  const YAML::Node& value() const { return value_; }
  const YAML::Mark& at() const { return at_; }
  int line() const { return at_.line + 1; }
  [[noreturn]] void Fail(const std::string& problem) const;

  // The text of a single value, as written.
  std::string ExactText() const { return file_->ExactText(value_); }
  // The same without white space at its ends. It must not be empty.
  std::string Text() const;
  // Gives Text to a parser of base/, and adds the place to its ConfigError.
  template <typename Parser>
  auto Parse(const Parser& parser) const {
    const std::string text = Text();
    try {
      return parser(text);
    } catch (const Error& error) {
      Fail(error.what());
    }
  }
  std::int64_t Number(std::int64_t least, std::int64_t most) const;
  config::YamlFile::Settings Settings() const;

  // The items of a list. A single value counts as a list of one.
  std::vector<Field> Items() const;
  // The entries of a mapping, in order, with `<<` merged in.
  std::vector<Field> Entries() const;
  // The same, for keys that have types. `identity` gives equal texts for equal keys.
  std::vector<Field> Entries(const std::function<std::string(const Field&)>& identity) const;
  // An entry's key, as a value.
  Field KeyField() const { return {*file_, key_, at_, key_}; }

  struct Key {
    std::string_view name;
    std::function<void(const Field&)> read;
  };
  // Gives each entry of a mapping to its reader.
  void Read(std::initializer_list<Key> keys) const;

 private:
  const config::YamlFile* file_;
  YAML::Node key_;
  YAML::Mark at_;
  YAML::Node value_;
};

}  // namespace tensorferry::pipeline
