#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include "tensorferry/error.h"

namespace tensorferry::testing {

// Whether `call` throws an Expected whose text holds each of `parts`.
template <typename Expected, typename Call>
::testing::AssertionResult Raises(const Call& call,
                                  std::initializer_list<std::string_view> parts = {}) {
  try {
    call();
  } catch (const Expected& error) {
    for (const std::string_view part : parts) {
      if (std::string_view(error.what()).find(part) == std::string_view::npos) {
        return ::testing::AssertionFailure() << '"' << error.what() << "\" lacks \"" << part << '"';
      }
    }
    return ::testing::AssertionSuccess();
  } catch (const Error& error) {
    return ::testing::AssertionFailure()
           << "it threw " << ToString(error.code()) << ": " << error.what();
  }
  return ::testing::AssertionFailure() << "it did not throw";
}

// The message of the ConfigError that `call` throws.
inline std::string Refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const ConfigError& error) {
    return error.what();
  }
  return "(accepted)";
}

}  // namespace tensorferry::testing
