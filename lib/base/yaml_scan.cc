#include "base/yaml_scan.h"

#include <fmt/core.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <utility>
#include <vector>

#include "base/text.h"
#include "base/yaml_file.h"

namespace tensorferry::base {
namespace {

constexpr const char* kOneDocument = "expected one YAML document";

// The value at the start of `source`, without its anchor, tag and quotes. Empty if it has no
// quotes.
std::string_view InsideQuotes(std::string_view source) {
  while (source.starts_with('&') || source.starts_with('!')) {
    const std::size_t next = source.find_first_not_of(" \t\n", source.find_first_of(" \t\n"));
    source.remove_prefix(std::min(next, source.size()));
  }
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

// Each empty line stands for a line end. Of those at the end yaml-cpp keeps one, after other text.
std::size_t DroppedLineEnds(std::string_view source, const std::string& value) {
  const std::string_view inside = InsideQuotes(source);
  const auto line_ends = static_cast<std::size_t>(
      std::ranges::count(inside.substr(inside.find_last_not_of(" \t\n") + 1), '\n'));
  const std::size_t accounted_for = value.empty() ? 1 : 2;
  return line_ends - std::min(line_ends, accounted_for);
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
    const std::size_t dropped = is_plain ? 0 : DroppedLineEnds(From(at), text);
    if (dropped > 0) scan_.dropped_line_ends[at.pos] = dropped;
    Open(at, anchor, '"', tag.size() + text.size() + dropped);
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
                        FormatBytes(kYamlBudget)));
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

YamlScan ScanYaml(const std::string& text) {
  // After a stray comma, yaml-cpp finds empty documents for ever.
  constexpr int kMostDocuments = 64;
  // It misses an unclosed quote if a line end comes last.
  std::istringstream stream(text.substr(0, text.find_last_not_of(" \t\n") + 1));
  YAML::Parser parser(stream);
  // Positions count bytes of UTF-8, so they point nowhere in a text of another encoding.
  YamlScanner scanner(IsUtf16Or32(text) ? std::string_view() : text);
  for (int index = 0; index < kMostDocuments; ++index) {
    if (!parser.HandleNextDocument(scanner)) return scanner.Take();
  }
  throw YAML::RepresentationException(YAML::Mark::null_mark(), kOneDocument);
}

}  // namespace tensorferry::base
