#include <sysexits.h>

#include "cli/program.h"

namespace tensorferry::testing {
namespace {

// As in a Docker container.
class SmallShm : public ProgramTest {
 protected:
  void SetUp() override {
    REQUIRE_PRIVILEGE(CanMount(), "mount a tmpfs");
    node_.shm.MountTmpfs(64 * kMiB);
  }
};

TEST_F(SmallShm, AClaimThatCannotFitExitsWith78) {
  for (const Strings& command :
       {Strings{"recv", "decode", "--out", "out", "--arena-max", "1GiB"},
        Strings{"demo", "--arena-max", "1GiB"}, Strings{"bench", "--arena-max", "1GiB"}}) {
    const std::string output = Output(EX_CONFIG, command);
    for (const char* part : {"1 GiB", "64 MiB", "--shm-size", "emptyDir"}) {
      EXPECT_TRUE(Contains(output, part));
    }
  }
}

TEST_F(SmallShm, TheDefaultsCarry300MiB) {
  const std::string blob = Blob(300 * kMiB);
  Write("large.safetensors", blob);
  const Running receiver = StartReceiver({"--count", "1"});
  Output(0, {"send", "decode", "large.safetensors"});
  EXPECT_TRUE(receiver->Exits(0));
  EXPECT_TRUE(Contains(receiver->out(), "300 MiB"));
  EXPECT_TRUE(Received(1) == blob);
  EXPECT_TRUE(Contains(Output(0, {"demo", "large.safetensors"}), "Every byte verified"));
}

TEST_F(SmallShm, TheDemoRunsAndLeavesNothing) {
  const std::string output = Output(0, {"demo"});
  for (const char* part : {" shm ", " file ", " inline ", "Every byte verified"}) {
    EXPECT_TRUE(Contains(output, part));
  }
  EXPECT_EQ(UsedBytes(node_.shm.path()), 0);
}

TEST_F(SmallShm, TheBenchmarkSaysWhatItLeftOut) {
  EXPECT_TRUE(Contains(Output(0, {"bench", "--rounds", "1"}),
                       "file_per_tensor did not run 1 x 64 MiB: shm_dir has only"));
}

}  // namespace
}  // namespace tensorferry::testing
