#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "base/yaml_file.h"
#include "tensorferry/error.h"

namespace tensorferry::pipeline {

// A value in a YAML file, with the key and the line that errors name. Reading it as the wrong kind
// of thing throws ConfigError.
class Field {
 public:
  Field(const base::YamlFile& file, std::string key, const YAML::Mark& at, const YAML::Node& value)
      : file_(&file), key_(std::move(key)), at_(at), value_(value) {}

  const std::string& key() const { return key_; }
  const YAML::Node& value() const { return value_; }
  int line() const { return at_.line + 1; }
  [[noreturn]] void Fail(const std::string& problem) const;

  // Neither empty nor with white space at its ends.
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
  // Plain scalars become numbers, booleans and null where YAML 1.2 says so.
  std::string Json() const;
  base::YamlFile::Settings Settings() const;

  // Of a list. A single value is a list of one.
  std::vector<Field> Items() const;
  // Of a mapping, in order, with `<<` merged in.
  std::vector<Field> Entries() const;

  struct Key {
    std::string_view name;
    std::function<void(const Field&)> read;
  };
  // Gives each entry of a mapping to its reader.
  void Read(std::initializer_list<Key> keys) const;

 private:
  std::vector<Field> Entries(int depth) const;

  const base::YamlFile* file_;
  std::string key_;
  YAML::Mark at_;
  YAML::Node value_;
};

}  // namespace tensorferry::pipeline
