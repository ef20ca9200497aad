#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

#include "simulation/flow/world.h"

namespace tensorferry::pipeline::flow {
namespace {

TEST(FlowSimulation, KeepsThePromises) {
  const char* const wanted = std::getenv("FLOW_SEEDS");
  const int seeds = wanted == nullptr ? 5000 : std::stoi(wanted);
  World::Tally tally;
  for (int seed = 1; seed <= seeds; ++seed) {
    try {
      World(seed, tally).Run();
    } catch (const std::exception& error) {
      FAIL() << "\nseed " << seed << ": " << error.what();
    }
  }
  // The worlds must be rough enough to prove something.
  EXPECT_GT(tally.ok, seeds / 4);
  EXPECT_GT(tally.failed, seeds / 20);
  EXPECT_GT(tally.moves, seeds / 4);
  EXPECT_GT(tally.ok_after_a_kill, seeds / 20);
  EXPECT_GT(tally.pauses, seeds);
  EXPECT_GT(tally.skips, seeds / 4);
}

}  // namespace
}  // namespace tensorferry::pipeline::flow
