#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>

#include "cli/program.h"

namespace tensorferry::testing {
namespace {

using Bench = ProgramTest;

TEST_F(Bench, ReportsEveryContenderOfEveryWorkloadAsJson) {
  const Running bench = Start({"bench", "--json", "--rounds", "2"});
  ASSERT_TRUE(bench->Exits(0));
  const auto report = nlohmann::json::parse(bench->out());

  Strings workloads;
  for (const auto& workload : report.at("workloads")) {
    workloads.push_back(workload.at("name"));
    const auto& contenders = workload.at("contenders");
    EXPECT_GE(contenders.size(), 2);
    EXPECT_EQ(contenders.at(workload.at("baseline").get<std::string>()).at("ratio"), 1.0);
    EXPECT_FALSE(contenders.at("tensorferry").at("paths").empty());
    for (const auto& figures : contenders) {
      if (figures.contains("skipped")) continue;
      EXPECT_GE(figures.at("samples"), 2);
      EXPECT_GE(figures.at("p99_us"), figures.at("median_us"));
    }
  }
  EXPECT_EQ(workloads,
            (Strings{"32 x 64 KiB", "4 x 2 MiB", "1 x 64 MiB", "128 B", "8 KiB", "128 B stream",
                     "decode step", "64 MiB by TCP", "4 x 2 MiB spilt"}));
  EXPECT_EQ(report["workloads"][7]["contenders"]["tensorferry"]["paths"][0], "inline");
  EXPECT_EQ(report["workloads"][8]["contenders"]["tensorferry"]["paths"][0], "file");
  EXPECT_TRUE(report.at("idle").at("start_us").is_number());
  EXPECT_GT(report.at("idle").at("rss_bytes"), 0);
  EXPECT_EQ(ListDirectory(node_.shm.path()).size(), 1) << "only run_dir may stay";
}

TEST_F(Bench, RunsOnlyTheRowThatIsNamed) {
  const Running bench = Start({"bench", "--json", "--rounds", "1", "--only", "128 B"});
  ASSERT_TRUE(bench->Exits(0));
  const auto workloads = nlohmann::json::parse(bench->out()).at("workloads");
  ASSERT_EQ(workloads.size(), 1);
  EXPECT_EQ(workloads[0].at("name"), "128 B");
  EXPECT_TRUE(Start({"bench", "--only", "128"})->Exits(64));
}

TEST_F(Bench, ComparesTcpAndTlsWithBareConnections) {
  const Running bench = Start({"bench", "--tcp", "--json", "--rounds", "1", "--size", "5MiB"});
  ASSERT_TRUE(bench->Exits(0));
  Strings baselines;
  const auto report = nlohmann::json::parse(bench->out());
  for (const auto& workload : report.at("workloads")) {
    baselines.push_back(workload.at("baseline"));
    EXPECT_EQ(workload.at("bytes"), 5 * kMiB);
    EXPECT_EQ(workload.at("contenders").at("tensorferry").at("paths")[0], "inline");
  }
  EXPECT_EQ(baselines, (Strings{"socket", "openssl"}));
}

TEST_F(Bench, CallsAServerOnAnotherNode) {
  const TempDir other_node;
  const Running server = Start({"bench", "--serve", "--listen", "tcp://127.0.0.1:0", "--run-dir",
                                other_node.path() + "/run"});
  const std::string quoted =
      server->AwaitLine("Serving. On the other host, run: tensorferry bench --call '");
  const Running caller = Start({"bench", "--call", quoted.substr(0, quoted.find('\'')), "--json",
                                "--rounds", "1", "--size", "5MiB"});
  ASSERT_TRUE(caller->Exits(0));
  const auto report = nlohmann::json::parse(caller->out());
  EXPECT_TRUE(report.at("subject").get<std::string>().starts_with("the channel tcp"));
  EXPECT_EQ(report.at("jobs").size(), 3);
  EXPECT_GT(report.at("jobs").at("one tensor").at("ways").at("back").at("median_us"), 0);
  server->Signal(SIGTERM);
  EXPECT_TRUE(server->Exits(0));
  EXPECT_NE(Output(64, {"bench", "--serve"}).find("--listen"), std::string::npos);
  EXPECT_NE(Output(64, {"bench", "--call", "127.0.0.1:1"}).find("tcp://"), std::string::npos);
}

TEST_F(Bench, ReplaysATraceAndCountsItsSpills) {
  std::ofstream(PathOf("trace")) << R"({"timestamp": 0, "input_length": 1000, "output_length": 9})"
                                 << "\r\n\n"
                                 << R"({"timestamp": 5, "input_length": 9000, "output_length": 1})";
  const Running bench =
      Start({"bench", "--trace", "trace", "--json", "--size", "9MiB", "--arena-max", "4MiB"});
  ASSERT_TRUE(bench->Exits(0));
  const auto report = nlohmann::json::parse(bench->out());
  EXPECT_EQ(report.at("requests"), 2);
  EXPECT_EQ(report.at("spills"), 1);
  std::ofstream(PathOf("trace"), std::ios::app) << "\n{\"timestamp\": 1}";
  EXPECT_NE(Output(1, {"bench", "--trace", "trace"}).find("line 4"), std::string::npos);
  std::ofstream(PathOf("trace")) << R"({"timestamp": 0, "input_length": NaN, "output_length": 9})";
  EXPECT_NE(Output(1, {"bench", "--trace", "trace"}).find("line 1: not valid JSON"),
            std::string::npos);
}

TEST_F(Bench, ComparesPagesAndPinning) {
  for (const std::string mode : {"--pages", "--pin"}) {
    const Running bench = Start({"bench", mode, "--json", "--rounds", "1", "--size", "2MiB"});
    ASSERT_TRUE(bench->Exits(0));
    const auto jobs = nlohmann::json::parse(bench->out()).at("jobs");
    ASSERT_FALSE(jobs.empty());
    for (const auto& job : jobs) {
      EXPECT_EQ(job.at("bytes"), 2 * kMiB);
      EXPECT_EQ(job.at("ways").size(), 2);
    }
  }
  EXPECT_TRUE(Start({"bench", "--pin", "--scale"})->Exits(64));
  EXPECT_TRUE(Start({"bench", "--size", "1MiB"})->Exits(64));
  EXPECT_TRUE(Start({"bench", "--pages", "--size", "3"})->Exits(64));
}

#ifdef TENSORFERRY_STAND_IN
TEST_F(Bench, RunsEveryDeviceCopyAndSaysWhenItIsNotOnAGpu) {
  launch_.variables["LD_LIBRARY_PATH"] = TENSORFERRY_STAND_IN;
  const Running bench = Start({"bench", "--device", "--json", "--rounds", "1", "--size", "1MiB"});
  ASSERT_TRUE(bench->Exits(0));
  const auto report = nlohmann::json::parse(bench->out());
  EXPECT_NE(report.at("subject").get<std::string>().find("stand-in"), std::string::npos);
  for (const char* job : {"device to host", "host to device"}) {
    const auto& speeds = report.at("jobs").at(job).at("ways").at("arena").at("speed_against");
    EXPECT_TRUE(speeds.contains("cuMemHostAlloc") && speeds.contains("pageable"));
  }
  EXPECT_EQ(report.at("jobs").size(), 3);
}
#endif

}  // namespace
}  // namespace tensorferry::testing
