#include <unistd.h>

#include <csignal>
#include <sstream>

#include "cli/program.h"

namespace tensorferry::testing {
namespace {

class Demo : public ProgramTest {
 protected:
  // The PATH of each row of this message.
  static Strings Paths(const std::string& table, const std::string& message) {
    Strings paths;
    for (std::size_t at = 0; (at = table.find(message, at)) != std::string::npos;) {
      at += message.size();
      std::istringstream(table.substr(at)) >> paths.emplace_back();
    }
    return paths;
  }

  static std::vector<pid_t> AwaitWorkers(const Program& demo) {
    std::vector<pid_t> workers;
    EXPECT_TRUE(Eventually([&] {
      std::istringstream list(ReadFile(fmt::format("/proc/{0}/task/{0}/children", demo.pid())));
      workers.clear();
      for (pid_t pid = 0; list >> pid;) workers.push_back(pid);
      return workers.size() == 2;
    }));
    return workers;
  }

  // An orphan may stay a zombie for as long as its new parent likes.
  static bool Gone(pid_t pid) {
    const std::string status = ReadFile(fmt::format("/proc/{}/status", pid));
    return status.empty() || status.find("(zombie)") != std::string::npos;
  }
};

TEST_F(Demo, MovesGeneratedTensorsOnEveryPath) {
  const std::string output = Output(0, {"demo"});
  EXPECT_EQ(Paths(output, "hidden states"), (Strings{"shm", "file", "inline"})) << output;
  EXPECT_EQ(Paths(output, "decode step"), (Strings{"inline", "inline", "inline"})) << output;
  for (const char* part :
       {"RATE", "FRAGMENTATION", "PINNED", "SPILLED", "3 echo stages", "Every byte verified"}) {
    EXPECT_TRUE(Contains(output, part));
  }
  EXPECT_EQ(ListDirectory(fmt::format("{}/tensorferry-{}", node_.shm.path(), ::geteuid())),
            Strings());
}

TEST_F(Demo, MovesFilesOnEveryPath) {
  Write("-a blob.safetensors", Blob(20 * kKiB));
  Write("none.npy", Npy("<f4", "(0,)", ""));
  const std::string output = Output(0, {"demo", "--", "-a blob.safetensors", "none.npy"});
  EXPECT_EQ(Paths(output, "blob.safetensors"), (Strings{"shm", "file", "inline"})) << output;
  EXPECT_EQ(Paths(output, "none.npy").size(), 3) << output;
}

TEST_F(Demo, NamesABadFileOnce) {
  Write("empty.npy", "");
  EXPECT_EQ(Output(1, {"demo", "empty.npy"}),
            "tensorferry: cannot read 'empty.npy': it is empty\n");
}

TEST_F(Demo, LeavesNoWorkerBehind) {
  for (const int signal : {SIGINT, SIGKILL}) {
    const Running demo = Start({"demo"});
    const std::vector<pid_t> workers = AwaitWorkers(*demo);
    demo->Signal(signal);
    EXPECT_TRUE(demo->Exits(signal == SIGKILL ? -signal : 128 + signal));
    for (const pid_t worker : workers) EXPECT_TRUE(Eventually([worker] { return Gone(worker); }));
  }
}

TEST_F(Demo, FailsWhenAWorkerDies) {
  const Running demo = Start({"demo", "--send-timeout", "2s"});
  const std::vector<pid_t> workers = AwaitWorkers(*demo);
  ASSERT_EQ(workers.size(), 2);
  ::kill(workers.back(), SIGKILL);
  EXPECT_TRUE(demo->Exits(1));
  EXPECT_TRUE(Contains(demo->err(), "the process demo-"));
  EXPECT_TRUE(Gone(workers.front()));
}

}  // namespace
}  // namespace tensorferry::testing
