#include "config/yaml_scan.h"

#include <fmt/core.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <utility>
#include <vector>

#include "base/text.h"
#include "config/yaml_file.h"

namespace tensorferry::config {
namespace {

constexpr const char* kOneDocument = "expected one YAML document";

constexpr std::string_view kYamlBlanks = " \t\n";

std::string_view SkipAnchorAndTag(std::string_view source) {
  while (source.starts_with('&') || source.starts_with('!')) {
    const std::size_t next =
        source.find_first_not_of(kYamlBlanks, source.find_first_of(kYamlBlanks));
    source.remove_prefix(std::min(next, source.size()));
  }
  return source;
}

// The text between the quotes of the value that starts `source`. Empty if it has no quotes.
std::string_view InsideQuotes(std::string_view source) {
  if (!source.starts_with('"') && !source.starts_with('\'')) return {};
  const char quote = source[0];
  for (std::size_t i = 1; i < source.size(); ++i) {
    if (source.substr(i).starts_with(quote == '"' ? "\\" : "''")) {
      ++i;
    } else if (source[i] == quote) {
      return source.substr(1, i - 1);
    }
  }
  return {};
}

// The lines of the block at the start of `source`, which end where its value's characters do.
std::string_view BlockLines(std::string_view source, std::string_view value) {
  const std::string_view lines = source.substr(std::min(source.find('\n'), source.size()));
  std::size_t end = lines.find_first_not_of(kYamlBlanks);
  for (const char c : value) {
    if (end != std::string_view::npos && kYamlBlanks.find(c) == std::string_view::npos)
      end = lines.find_first_not_of(kYamlBlanks, end + 1);
  }
  return lines.substr(0, end);
}

// How many line ends the value should end with, or 0 if yaml-cpp has already kept them all.
std::size_t FinalLineEnds(std::string_view source, std::string_view value) {
  std::string_view header = source.substr(0, 3);
  header = header.substr(0, header.find_first_of(kYamlBlanks));
  if (header.starts_with('>') && header.find('+') != std::string_view::npos) {
    const bool is_blank = value.find_first_not_of(kYamlBlanks) == std::string_view::npos;
    return is_blank ? 0 : CountFinalLineEnds(BlockLines(source, value));
  }
  // In quotes, each empty line stands for a line end. yaml-cpp keeps one of them, after other text.
  const std::size_t written = CountFinalLineEnds(InsideQuotes(source));
  const std::size_t accounted_for = value.empty() ? 1 : 2;
  return written > accounted_for ? CountFinalLineEnds(value) + written - accounted_for : 0;
}

class YamlScanner final : public YAML::EventHandler {
 public:
  using Mark = YAML::Mark;
  using Anchor = YAML::anchor_t;
  using Style = YAML::EmitterStyle::value;

  // Positions do not count a byte order mark.
  explicit YamlScanner(std::string_view text)
      : text_(text.substr(text.starts_with("\ufeff") ? 3 : 0)) {}

  YamlScan Take() { return std::move(scan_); }

  void OnDocumentStart(const Mark&) override { ++documents_; }
  void OnDocumentEnd() override {}

  void OnNull(const Mark& at, Anchor anchor) override {
    Open(at, anchor, '~', 0);
    Close();
  }
  void OnScalar(const Mark& at, const std::string& tag, Anchor anchor,
                const std::string& text) override {
    if (documents_ > 1) throw YAML::RepresentationException(at, kOneDocument);
    const bool is_plain = tag == "?";
    const std::size_t line_ends = is_plain ? 0 : FinalLineEnds(SkipAnchorAndTag(From(at)), text);
    if (line_ends > 0) scan_.final_line_ends[at.pos] = line_ends;
    Open(at, anchor, '"', tag.size() + text.size() + line_ends);
    if (is_plain) scan_.outline += WithPlainSpaces(text);
    Close();
  }
  void OnAlias(const Mark& at, Anchor anchor) override {
    const auto named = anchors_.find(anchor);
    if (named == anchors_.end())
      throw YAML::RepresentationException(at, "this alias is inside the value that it names");
    Open(at, YAML::NullAnchor, '*', named->second.bytes - kYamlValueBytes);
    open_.back().depth = named->second.depth;
    Close();
  }
  void OnSequenceStart(const Mark& at, const std::string& tag, Anchor anchor, Style) override {
    Open(at, anchor, '[', tag.size());
  }
  void OnMapStart(const Mark& at, const std::string& tag, Anchor anchor, Style) override {
    Open(at, anchor, '{', tag.size());
  }
  void OnSequenceEnd() override { Close(); }
  void OnMapEnd() override { Close(); }

 private:
  struct OpenValue {
    Mark at;
    Anchor anchor;
    std::uint64_t bytes_before;
    int depth = 1;
  };
  struct Size {
    std::uint64_t bytes;
    int depth;
  };

  std::string_view From(const Mark& at) const {
    return text_.substr(std::min<std::size_t>(at.pos, text_.size()));
  }

  void Open(const Mark& at, Anchor anchor, char kind, std::uint64_t bytes) {
    open_.push_back({at, anchor, scan_.bytes});
    scan_.outline += kind;
    scan_.bytes += kYamlValueBytes + bytes;
    if (scan_.bytes <= kYamlBudget) return;
    throw YAML::RepresentationException(
        at, fmt::format("with its aliases written out, the file is larger than {}. Use fewer, or "
                        "keep large values in a file of their own",
                        base::FormatBytes(kYamlBudget)));
  }

  void Close() {
    constexpr int kDeepest = 128;
    const OpenValue value = open_.back();
    open_.pop_back();
    scan_.outline += '\0';
    if (value.depth > kDeepest) {
      throw YAML::RepresentationException(
          value.at, fmt::format("values are nested more than {} deep", kDeepest));
    }
    if (value.anchor != YAML::NullAnchor)
      anchors_[value.anchor] = {scan_.bytes - value.bytes_before, value.depth};
    if (!open_.empty()) open_.back().depth = std::max(open_.back().depth, value.depth + 1);
  }

  std::string_view text_;
  YamlScan scan_;
  std::vector<OpenValue> open_;
  std::map<Anchor, Size> anchors_;
  int documents_ = 0;
};

}  // namespace

std::size_t CountFinalLineEnds(std::string_view text) {
  return std::ranges::count(text.substr(text.find_last_not_of(kYamlBlanks) + 1), '\n');
}

YamlScan ScanYaml(const std::string& text) {
  // After a stray comma, yaml-cpp finds empty documents for ever.
  constexpr int kMostDocuments = 64;
  // yaml-cpp misses an unclosed quote if a line end comes last.
  std::istringstream stream(text.substr(0, text.find_last_not_of(kYamlBlanks) + 1));
  YAML::Parser parser(stream);
  // Positions count bytes of UTF-8, so they point nowhere in a text of another encoding.
  YamlScanner scanner(IsUtf16Or32(text) ? std::string_view() : text);
  for (int index = 0; index < kMostDocuments; ++index) {
    if (!parser.HandleNextDocument(scanner)) return scanner.Take();
  }
  throw YAML::RepresentationException(YAML::Mark::null_mark(), kOneDocument);
}

}  // namespace tensorferry::config
