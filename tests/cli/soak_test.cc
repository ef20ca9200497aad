#include <algorithm>
#include <csignal>
#include <sstream>

#include "cli/program.h"

namespace tensorferry::testing {
namespace {

using Soak = ProgramTest;

TEST_F(Soak, PassesTwentySecondsOfKillsAndStops) {
  const std::string output = Output(0, {"soak", "--duration", "20s", "--fault-interval", "700ms"});
  EXPECT_NE(output.find("Passed"), std::string::npos) << output;
  EXPECT_EQ(output.find("\n0 kills"), std::string::npos) << output;

  const std::string series = ReadFile(PathOf("soak.csv"));
  for (const char* column :
       {"arena_segments", "arena_largest_free_block_bytes", "pinned_bytes", "spills_total",
        "backpressure_seconds_total", "resident_bytes", "descriptors"}) {
    EXPECT_LT(series.find(column), series.find('\n')) << column;
  }
  EXPECT_GT(std::count(series.begin(), series.end(), '\n'), 4);
}

TEST_F(Soak, PassesOnTheRingLane) {
  const std::string output = Output(0, {"soak", "--duration", "10s", "--fault-interval", "500ms",
                                        "--lane", "ring", "--spin", "20us"});
  EXPECT_NE(output.find("Passed"), std::string::npos) << output;
}

TEST_F(Soak, PassesOnRdma) {
  const std::string output =
      Output(0, {"soak", "--duration", "10s", "--fault-interval", "1s", "--max-size", "16MiB",
                 "--paths", "shm,file,inline,rdma", "--rdma-provider", "tcp"});
  EXPECT_NE(output.find("Passed"), std::string::npos) << output;
  EXPECT_NE(output.find(" by rdma"), std::string::npos) << output;
}

TEST_F(Soak, FailsWhenAPlayerDiesUnasked) {
  const Running soak =
      Start({"soak", "--max-size", "1MiB", "--duration", "10m", "--fault-interval", "10m"});
  const std::string pid = std::to_string(soak->pid());
  pid_t player = 0;
  ASSERT_TRUE(Eventually([&] {
    std::istringstream children(ReadFile("/proc/" + pid + "/task/" + pid + "/children"));
    return static_cast<bool>(children >> player);
  }));
  ::kill(player, SIGKILL);
  EXPECT_TRUE(soak->Exits(1));
  EXPECT_NE(soak->err().find("killed by signal 9"), std::string::npos) << soak->err();
}

TEST_F(Soak, RefusesABadDuration) {
  EXPECT_NE(Output(64, {"soak", "--duration", "soon"}).find("--duration"), std::string::npos);
}

}  // namespace
}  // namespace tensorferry::testing
