#pragma once

#include <yaml-cpp/yaml.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tensorferry::base {

// A mapping that a person wrote. Every error is a ConfigError with the file and the line.
class YamlFile {
 public:
  using Settings = std::vector<std::pair<std::string, std::string>>;

  // `kind` is "settings file" or the like.
  YamlFile(std::string path, std::string_view kind);

  // A mapping, or null if the file is empty.
  const YAML::Node& root() const { return root_; }

  [[noreturn]] void Fail(const YAML::Mark& at, const std::string& problem) const;

  // The keys and values of a section of settings, each of which Config::Set takes.
  Settings ReadSettings(const YAML::Node& section) const;

 private:
  std::string path_;
  YAML::Node root_;
};

}  // namespace tensorferry::base
