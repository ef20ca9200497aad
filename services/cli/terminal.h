#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorferry/config.h"

namespace tensorferry::cli {

// Writes a line to standard output at once. Outside text must be quoted already.
void PrintLine(std::string_view line);
// Writes "tensorferry: <line>" to standard error, as one printable line.
void ComplainLine(std::string_view line);

template <typename... Args>
void Print(fmt::format_string<Args...> format, Args&&... args) {
  PrintLine(fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void Complain(fmt::format_string<Args...> format, Args&&... args) {
  ComplainLine(fmt::format(format, std::forward<Args>(args)...));
}

// Prints rows in columns. The first `text_columns` are aligned left, and the figures right.
using Row = std::vector<std::string>;
void PrintTable(const std::vector<Row>& rows, std::size_t text_columns);
std::vector<std::string> FormatTable(const std::vector<Row>& rows, std::size_t text_columns);

std::string FormatCount(std::uint64_t count, std::string_view noun);  // "1 tensor", "2 tensors"
std::string FormatTime(Duration time);                                // "85.2 us", "1.31 ms"

// A bar on standard error, if that is a terminal. Destroying it erases it.
class ProgressBar {
 public:
  ProgressBar();
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void Draw(double fraction, std::string_view label) const;

 private:
  bool visible_;
};

}  // namespace tensorferry::cli
