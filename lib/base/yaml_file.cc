#include "base/yaml_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>
#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <sstream>
#include <utility>

#include "base/fd.h"
#include "base/settings.h"
#include "base/text.h"
#include "tensorferry/config.h"
#include "tensorferry/error.h"

namespace tensorferry {
namespace base {
namespace {

std::string ReadWhole(const std::string& path, std::string_view kind) {
  const auto unreadable = [&](const std::string& why) {
    return ConfigError(fmt::format("cannot read the {} {}: {}", kind, Quote(path), why));
  };
  // Without O_NONBLOCK, opening a pipe could wait while Fd::Open keeps forks out.
  const auto file =
      Fd::Open([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
  if (!file || ::fcntl(file.get(), F_SETFL, 0) != 0) throw unreadable(FormatErrno(errno));
  std::string text;
  std::array<char, 4096> block{};
  while (text.size() <= kMiB) {
    const ssize_t got = ::read(file.get(), block.data(), block.size());
    if (got == 0) return text;
    if (got < 0 && errno != EINTR) throw unreadable(FormatErrno(errno));
    if (got > 0) text.append(block.data(), static_cast<std::size_t>(got));
  }
  throw unreadable("it is larger than 1 MiB");
}

// yaml-cpp takes neither a lone CR for a line end nor a no-break space for a space, and it misses
// an unclosed quote if a line end comes last.
std::string Normalize(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) return std::string(text);  // UTF-16 or UTF-32.
  std::string plain;
  while (!text.empty()) {
    const bool no_break = text.starts_with("\u00a0");
    plain += no_break ? ' ' : (text[0] == '\r' ? '\n' : text[0]);
    text.remove_prefix(no_break || text.starts_with("\r\n") ? 2 : 1);
  }
  plain.erase(plain.find_last_not_of(" \t\n") + 1);
  return plain;
}

// yaml-cpp's own words, such as "illegal map value", seldom show the cause.
std::string Explain(const YAML::Exception& error, const std::string& text) {
  if (error.msg == YAML::ErrorMsg::EOF_IN_SCALAR) return "the file ends inside quotes";
  std::istringstream lines(text);
  std::string line;
  for (int index = 0; index <= error.mark.line; ++index) std::getline(lines, line);
  if (line.find('\t') < line.find_first_not_of(" \t")) return "indent with spaces, not tabs";
  return fmt::format("{} in {}", Printable(error.msg), Quote(line));
}

// Notes where the first scalar is.
struct FirstScalar final : YAML::EventHandler {
  using Mark = YAML::Mark;
  using Anchor = YAML::anchor_t;
  using Style = YAML::EmitterStyle::value;

  void OnScalar(const Mark& mark, const std::string&, Anchor, const std::string&) override {
    if (!at) at = mark;
  }
  void OnDocumentStart(const Mark&) override {}
  void OnDocumentEnd() override {}
  void OnNull(const Mark&, Anchor) override {}
  void OnAlias(const Mark&, Anchor) override {}
  void OnSequenceStart(const Mark&, const std::string&, Anchor, Style) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const Mark&, const std::string&, Anchor, Style) override {}
  void OnMapEnd() override {}

  std::optional<Mark> at;
};

// Where there is something after the first document, which YAML::Load would pass over.
// YAML::LoadAll is of no use here: a stray comma makes it loop for ever.
std::optional<YAML::Mark> FindLaterDocument(const std::string& text) {
  constexpr int kMostDocuments = 64;
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  for (int index = 0; index < kMostDocuments; ++index) {
    FirstScalar scalar;
    if (!parser.HandleNextDocument(scalar)) return std::nullopt;
    if (index > 0 && scalar.at) return scalar.at;
  }
  return YAML::Mark::null_mark();
}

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
    for (const auto& entry : section) {
      const YAML::Mark at = entry.first.Mark();
      if (!entry.first.IsScalar())
        file_.Fail(at, "expected the name of a setting before the colon");
      const std::string key = prefix + entry.first.Scalar();
      const YAML::Node& value = entry.second;
      if (IsSection(key) && (value.IsMap() || value.IsNull())) {
        ReadSection(key + ".", value);
      } else if (FindSetting(key) != nullptr) {
        Set(at, key, Text(at, key, value));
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
  const std::string text = Normalize(ReadWhole(path_, kind));
  try {
    root_ = YAML::Load(text);
    if (!root_.IsNull() && !root_.IsMap()) {
      Fail(root_.Mark(), "expected lines of 'key: value', with a space after the colon");
    }
    if (const auto later = FindLaterDocument(text)) Fail(*later, "expected one YAML document");
  } catch (const YAML::Exception& error) {
    Fail(error.mark, "not valid YAML: " + Explain(error, text));
  }
}

void YamlFile::Fail(const YAML::Mark& at, const std::string& problem) const {
  const std::string line = at.is_null() ? "" : fmt::format(", line {}", at.line + 1);
  throw ConfigError(fmt::format("{}{}: {}", Quote(path_), line, problem));
}

YamlFile::Settings YamlFile::ReadSettings(const YAML::Node& section) const {
  return SettingsReader(*this).Read(section);
}

}  // namespace base

void Config::ApplyFile(const std::string& yaml_path) {
  const base::YamlFile file(yaml_path, "settings file");
  for (const auto& [key, value] : file.ReadSettings(file.root())) Set(key, value);
}

}  // namespace tensorferry
