#pragma once

#include <yaml-cpp/yaml.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tensorferry::config {

// A YAML file whose root is a mapping. Every error is a ConfigError with the file and the line.
// However its aliases expand, its values are of a bounded size and depth, and none holds itself.
class YamlFile {
 public:
  using Settings = std::vector<std::pair<std::string, std::string>>;
  struct Entry {
    YAML::Node key;
    YAML::Node value;
  };
  // Gives equal texts for keys that are the same.
  using KeyIdentity = std::function<std::string(const YAML::Node&)>;

  // `kind` is "settings file" or the like.
  YamlFile(std::string path, std::string_view kind);

  // A mapping, or null if the file is empty.
  const YAML::Node& root() const { return root_; }

  [[noreturn]] void Fail(const YAML::Mark& at, const std::string& problem) const;

  // Node::Scalar, with all the line ends that it was written with.
  std::string ExactText(const YAML::Node& scalar) const;

  // Counts `bytes` that a reader builds from a value against the file's size budget.
  void Charge(const YAML::Mark& at, std::uint64_t bytes);

  // A mapping's own entries, and then those that `<<` merges in and that no earlier mapping has.
  // A key that is repeated within one mapping is returned each time.
  std::vector<Entry> Entries(const YAML::Node& mapping,
                             const KeyIdentity& identity = &YAML::Node::Scalar) const;

  // The keys and values of a section of settings, each of which Config::Set takes.
  Settings ReadSettings(const YAML::Node& section) const;

 private:
  std::string path_;
  YAML::Node root_;
  std::uint64_t bytes_ = 0;
  std::map<int, std::size_t> final_line_ends_;  // As in YamlScan.
};

// With a space for each no-break space.
std::string WithPlainSpaces(std::string_view text);

}  // namespace tensorferry::config
