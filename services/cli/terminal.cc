#include "cli/terminal.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "base/clock.h"
#include "base/stderr_writer.h"
#include "base/text.h"

namespace tensorferry::cli {
namespace {

// A failure is left in the stream's error flag, for main: it must not cost a received message.
void Write(std::FILE* stream, const std::string& text) {
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

bool CanRedraw() {
  const char* terminal = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) == 1 && (terminal == nullptr || std::string(terminal) != "dumb");
}

}  // namespace

void PrintLine(std::string_view line) { Write(stdout, fmt::format("{}\n", line)); }

void ComplainLine(std::string_view line) {
  base::FlushStderr();  // Earlier log lines go first.
  Write(stderr, fmt::format("tensorferry: {}\n", base::Printable(line)));
}

void PrintTable(const std::vector<Row>& rows, std::size_t text_columns) {
  for (const std::string& line : FormatTable(rows, text_columns)) PrintLine(line);
}

std::vector<std::string> FormatTable(const std::vector<Row>& rows, std::size_t text_columns) {
  std::vector<std::string> lines;
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], row[i].size());
    }
  }
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += i < text_columns ? fmt::format("{:<{}}  ", row[i], widths[i])
                               : fmt::format("{:>{}}  ", row[i], widths[i]);
    }
    line.erase(line.find_last_not_of(' ') + 1);
    lines.push_back(std::move(line));
  }
  return lines;
}

std::string FormatCount(std::uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string FormatTime(Duration time) {
  const double seconds = base::Seconds(time);
  if (seconds < 1e-3) return fmt::format("{:.1f} us", seconds * 1e6);
  if (seconds < 1) return fmt::format("{:.2f} ms", seconds * 1e3);
  return fmt::format("{:.2f} s", seconds);
}

ProgressBar::ProgressBar() : visible_(CanRedraw()) {}

ProgressBar::~ProgressBar() {
  if (visible_) Write(stderr, "\r\033[K");
}

void ProgressBar::Draw(double fraction, std::string_view label) const {
  if (!visible_) return;
  constexpr std::size_t kWidth = 24;
  fraction = std::clamp(fraction, 0.0, 1.0);
  const std::string filled(static_cast<std::size_t>(fraction * kWidth), '#');
  // Wrapping is turned off meanwhile, as a wrapped line could not be redrawn.
  Write(stderr, fmt::format("\r\033[?7l[{:<{}}] {:3.0f}% {}\033[K\033[?7h\r", filled, kWidth,
                            fraction * 100, label));
}

}  // namespace tensorferry::cli
