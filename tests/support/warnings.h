#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "base/mutex.h"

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
  mutable base::Mutex mutex_;
  std::vector<std::string> lines_ TF_GUARDED_BY(mutex_);
};

::testing::AssertionResult Mentions(const std::string& text,
                                    std::initializer_list<std::string_view> parts);

}  // namespace tensorferry::testing
