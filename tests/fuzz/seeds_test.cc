#include <gtest/gtest.h>

#include <string>

#include "fuzz/targets/target.h"

namespace tensorferry::fuzz {
namespace {

// A seed that is refused would leave the fuzzer at the parser's gate.
TEST(Fuzz, EverySeedIsAcceptedAndEveryCutOfItIsSurvived) {
  for (const Target& target : AllTargets()) {
    for (const std::string& seed : target.seeds()) {
      EXPECT_TRUE(target.run(seed)) << target.name << ": " << ::testing::PrintToString(seed);
      for (std::size_t size = 0; size < seed.size(); size += 1 + seed.size() / 64) {
        target.run(seed.substr(0, size));
      }
    }
  }
}

}  // namespace
}  // namespace tensorferry::fuzz
