#include "support/warnings.h"

#include <algorithm>
#include <cstdio>

#include "tensorferry/log.h"

namespace tensorferry::testing {

Warnings::Warnings() {
  SetLogSink([this](LogLevel level, std::string_view line) {
    const base::MutexLock lock(mutex_);
    if (level == LogLevel::kWarning) lines_.emplace_back(line);
  });
}

Warnings::~Warnings() {
  SetLogSink(nullptr);
  if (!::testing::Test::HasFailure()) return;
  for (const std::string& line : lines_) std::printf("warning: %s\n", line.c_str());
}

int Warnings::Count(std::initializer_list<std::string_view> parts) const {
  const base::MutexLock lock(mutex_);
  return static_cast<int>(std::count_if(lines_.begin(), lines_.end(), [&](const std::string& line) {
    return static_cast<bool>(Mentions(line, parts));
  }));
}

::testing::AssertionResult Mentions(const std::string& text,
                                    std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string::npos) {
      return ::testing::AssertionFailure() << "no \"" << part << "\" in: " << text;
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace tensorferry::testing
