#include "config/yaml_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <sstream>
#include <utility>

#include "base/text.h"
#include "config/settings.h"
#include "config/yaml_scan.h"
#include "io/fd.h"
#include "tensorferry/config.h"
#include "tensorferry/error.h"

namespace tensorferry {
namespace config {
namespace {

std::string ReadWhole(const std::string& path, std::string_view kind) {
  const auto unreadable = [&](const std::string& why) {
    return ConfigError(fmt::format("cannot read the {} {}: {}", kind, base::Quote(path), why));
  };
  // Without O_NONBLOCK, opening a pipe could wait while Fd::Open keeps forks out.
  const auto file =
      io::Fd::Open([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
  if (!file || ::fcntl(file.get(), F_SETFL, 0) != 0) throw unreadable(base::FormatErrno(errno));
  std::string text;
  std::array<char, 4096> block{};
  while (text.size() <= kMiB) {
    const ssize_t got = ::read(file.get(), block.data(), block.size());
    if (got == 0) return text;
    if (got < 0 && errno != EINTR) throw unreadable(base::FormatErrno(errno));
    if (got > 0) text.append(block.data(), static_cast<std::size_t>(got));
  }
  throw unreadable("it is larger than 1 MiB");
}

std::string ReplaceAll(std::string_view text, std::string_view from, char to) {
  std::string replaced;
  for (std::size_t at = 0; (at = text.find(from)) != std::string_view::npos;) {
    replaced.append(text.substr(0, at)).push_back(to);
    text.remove_prefix(at + from.size());
  }
  return replaced.append(text);
}

// yaml-cpp does not take a lone CR for a line end, or a tab in the last lines for blank. The last
// line ends stay, since they may belong to a block of text.
std::string NormalizeLines(const std::string& text) {
  if (IsUtf16Or32(text)) return text;
  const std::string lines = ReplaceAll(ReplaceAll(text, "\r\n", '\n'), "\r", '\n');
  const std::size_t blank_lines = lines.find('\n', lines.find_last_not_of(" \t\n") + 1);
  return lines.substr(0, lines.find('\t', blank_lines));
}

std::optional<std::string> OutlineOf(const std::string& text) {
  try {
    return ScanYaml(text).outline;
  } catch (const YAML::Exception&) {
    return std::nullopt;
  }
}

// A file that was pasted from a web page has no-break spaces in its layout, which YAML does not
// take for spaces. In any other file they are part of a text, and stay.
std::string NormalizeSpaces(const std::string& text) {
  const std::string plain = IsUtf16Or32(text) ? text : WithPlainSpaces(text);
  if (plain == text) return text;
  const std::optional<std::string> as_written = OutlineOf(text);
  return as_written && OutlineOf(plain).value_or(*as_written) == *as_written ? text : plain;
}

// yaml-cpp's own words, such as "illegal map value", seldom show the cause.
std::string Explain(const YAML::Exception& error, const std::string& text) {
  if (error.msg == YAML::ErrorMsg::EOF_IN_SCALAR) return "the file ends inside quotes";
  std::istringstream lines(text);
  std::string line;
  for (int index = 0; index <= error.mark.line; ++index) std::getline(lines, line);
  if (line.find('\t') < line.find_first_not_of(" \t")) return "indent with spaces, not tabs";
  return fmt::format("{} in {}", base::Printable(error.msg), base::Quote(line));
}

bool IsMergeKey(const YAML::Node& key) {
  return key.Scalar() == "<<" && (key.Tag() == "?" || key.Tag() == "tag:yaml.org,2002:merge");
}

class Merger {
 public:
  Merger(const YamlFile& file, const YamlFile::KeyIdentity& identity)
      : file_(file), identity_(identity) {}

  std::vector<YamlFile::Entry> Merge(const YAML::Node& mapping) {
    Add(mapping);
    return std::move(entries_);
  }

 private:
  void Add(const YAML::Node& mapping) {
    std::set<std::string> own;
    std::vector<YamlFile::Entry> merges;
    for (const auto& entry : mapping) {
      if (IsMergeKey(entry.first)) {
        merges.push_back({entry.first, entry.second});
      } else if (std::string key = identity_(entry.first); !taken_.contains(key)) {
        own.insert(std::move(key));
        entries_.push_back({entry.first, entry.second});
      }
    }
    taken_.merge(own);
    if (merges.empty()) return;
    const auto& [key, sources] = merges.back();
    if (merges.size() > 1) {
      file_.Fail(key.Mark(), fmt::format("<< is already set on line {}. To merge several "
                                         "mappings, write <<: [*first, *second]",
                                         merges.front().key.Mark().line + 1));
    }
    if (!sources.IsSequence()) return AddSource(key, sources);
    for (const YAML::Node& source : sources) AddSource(key, source);
  }

  void AddSource(const YAML::Node& key, const YAML::Node& source) {
    if (!source.IsMap() && !source.IsNull())
      file_.Fail(key.Mark(), "<<: expected a mapping such as *name, or a list of mappings");
    Add(source);
  }

  const YamlFile& file_;
  const YamlFile::KeyIdentity& identity_;
  std::set<std::string> taken_;
  std::vector<YamlFile::Entry> entries_;
};

bool IsSection(const std::string& key) {
  const auto settings = Settings();
  return std::any_of(settings.begin(), settings.end(),
                     [&](const Setting& setting) { return setting.key.starts_with(key + "."); });
}

class SettingsReader {
 public:
  explicit SettingsReader(const YamlFile& file) : file_(file) {}

  YamlFile::Settings Read(const YAML::Node& section) {
    ReadSection("", section);
    return std::move(settings_);
  }

 private:
  void ReadSection(const std::string& prefix, const YAML::Node& section) {
    for (const auto& [name, value] : file_.Entries(section)) {
      const YAML::Mark at = name.Mark();
      if (!name.IsScalar()) file_.Fail(at, "expected the name of a setting before the colon");
      const std::string key = prefix + name.Scalar();
      if (IsSection(key) && (value.IsMap() || value.IsNull())) {
        ReadSection(key + ".", value);
      } else if (FindSetting(key) != nullptr) {
        Set(at, key, WithPlainSpaces(Text(at, key, value)));
      } else {
        // Under a mistyped section, the first key says which setting was meant.
        const bool nested = value.IsMap() && value.size() > 0;
        Set(at, nested ? key + "." + value.begin()->first.Scalar() : key, "");
      }
    }
  }

  std::string Text(const YAML::Mark& at, const std::string& key, const YAML::Node& value) const {
    if (value.IsNull()) return "";
    if (value.IsScalar()) return value.Scalar();
    if (FindSetting(key)->value_name != "LIST") file_.Fail(at, key + ": expected a single value");
    std::string list;
    for (const auto& item : value) {
      if (value.IsMap() || !item.IsScalar()) file_.Fail(at, key + ": expected a list of names");
      list += item.Scalar() + ",";
    }
    return list;
  }

  void Set(const YAML::Mark& at, const std::string& key, const std::string& value) {
    const auto [first, fresh] = lines_.emplace(key, at.line + 1);
    if (!fresh) file_.Fail(at, fmt::format("{} is already set on line {}", key, first->second));
    try {
      Config().Set(key, value);
      settings_.emplace_back(key, value);
    } catch (const ConfigError& error) {
      file_.Fail(at, error.what());
    }
  }

  const YamlFile& file_;
  YamlFile::Settings settings_;
  std::map<std::string, int> lines_;
};

}  // namespace

YamlFile::YamlFile(std::string path, std::string_view kind) : path_(std::move(path)) {
  const std::string text = NormalizeSpaces(NormalizeLines(ReadWhole(path_, kind)));
  try {
    YamlScan scan = ScanYaml(text);
    bytes_ = scan.bytes;
    final_line_ends_ = std::move(scan.final_line_ends);
    root_ = YAML::Load(text);
  } catch (const YAML::RepresentationException& error) {
    Fail(error.mark, error.msg);
  } catch (const YAML::Exception& error) {
    Fail(error.mark, "not valid YAML: " + Explain(error, text));
  }
  if (!root_.IsNull() && !root_.IsMap())
    Fail(root_.Mark(), "expected lines of 'key: value', with a space after the colon");
}

void YamlFile::Fail(const YAML::Mark& at, const std::string& problem) const {
  const std::string line = at.is_null() ? "" : fmt::format(", line {}", at.line + 1);
  throw ConfigError(fmt::format("{}{}: {}", base::Quote(path_), line, problem));
}

std::string YamlFile::ExactText(const YAML::Node& scalar) const {
  std::string text = scalar.Scalar();
  const auto wanted = final_line_ends_.find(scalar.Mark().pos);
  if (wanted == final_line_ends_.end()) return text;
  return text.append(wanted->second - std::min(wanted->second, CountFinalLineEnds(text)), '\n');
}

void YamlFile::Charge(const YAML::Mark& at, std::uint64_t bytes) {
  bytes_ += bytes;
  if (bytes_ > kYamlBudget) {
    Fail(at, fmt::format("what the file defines is larger than {}. Split it into several",
                         base::FormatBytes(kYamlBudget)));
  }
}

std::vector<YamlFile::Entry> YamlFile::Entries(const YAML::Node& mapping,
                                               const KeyIdentity& identity) const {
  return Merger(*this, identity).Merge(mapping);
}

YamlFile::Settings YamlFile::ReadSettings(const YAML::Node& section) const {
  return SettingsReader(*this).Read(section);
}

std::string WithPlainSpaces(std::string_view text) { return ReplaceAll(text, "\u00a0", ' '); }

}  // namespace config

void Config::ApplyFile(const std::string& yaml_path) {
  const config::YamlFile file(yaml_path, "settings file");
  for (const auto& [key, value] : file.ReadSettings(file.root())) Set(key, value);
}

}  // namespace tensorferry
