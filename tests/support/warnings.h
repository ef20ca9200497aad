#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace tensorferry::testing {

// Collects the library's warnings.
class Warnings {
 public:
  Warnings();
  ~Warnings();
  Warnings(const Warnings&) = delete;
  Warnings& operator=(const Warnings&) = delete;

  // The lines that contain every one of `parts`.
  int Count(std::initializer_list<std::string_view> parts = {}) const;

 private:
  mutable std::mutex mutex_;
  std::vector<std::string> lines_;
};

::testing::AssertionResult Mentions(const std::string& text,
                                    std::initializer_list<std::string_view> parts);

}  // namespace tensorferry::testing
