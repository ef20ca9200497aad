#include "pipeline/spec/spec.h"

#include <gmock/gmock.h>

#include <fstream>

#include "support/errors.h"
#include "support/sandbox.h"

namespace tensorferry::pipeline {
namespace {

using ::testing::ElementsAre;
using testing::Raises;

Spec ReadSpec(const std::string& text) {
  const testing::TempDir directory;
  const std::string path = directory.path() + "/pipelines.yaml";
  std::ofstream(path) << text;
  return Spec::Read(path);
}

std::string WithStages(const std::string& stages) {
  return "pipelines:\n  p:\n    stages: [" + stages + "]\n";
}

TEST(Spec, NamesReplicasByCountOrByList) {
  const Spec spec =
      ReadSpec(WithStages("{name: a, handler: echo}, {name: b, handler: echo, replicas: 2}, "
                          "{name: c, handler: echo, replicas: [near, 'tcp://127.0.0.1:7000']}"));
  std::vector<std::string> names;
  for (const StageSpec& stage : spec.stages) {
    for (const ReplicaSpec& replica : stage.replicas) names.push_back(replica.name);
  }
  EXPECT_THAT(names, ElementsAre("a", "b-0", "b-1", "near", "c.1"));
  EXPECT_THAT(spec.FindPipeline("p")->stages, ElementsAre("a", "b", "c"));
  EXPECT_EQ(spec.FindPipeline("q"), nullptr);
  EXPECT_TRUE(Raises<ConfigError>([&] { spec.Stage("d"); }, {"no stage 'd'", "a, b, c"}));
}

TEST(Spec, AStagesSettingsOverrideTheFilesAndAReplicaListensWhereItIsListed) {
  const Spec spec = ReadSpec(
      "settings: {ttl: 5s, group: shared}\n" +
      WithStages(
          "{name: a, handler: echo, settings: {ttl: 7s}, replicas: ['tcp://127.0.0.1:7000']}"));
  Config config;
  spec.Apply(spec.stages[0], spec.stages[0].replicas[0], config);
  EXPECT_EQ(config.ttl, std::chrono::seconds(7));
  EXPECT_EQ(config.group, "shared");
  EXPECT_EQ(config.listen, "tcp://127.0.0.1:7000");
}

TEST(Spec, SaysWhatIsWrong) {
  const std::string good = WithStages("{name: a, handler: echo}");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"version: 1\n", "it defines no pipeline"},
      {"later_key: 1\nversion: 2\n", "pipeline files of version 1"},
      {"gateway: {max_request: 1}\n" + good, "The nearest is max_requests"},
      {"gateway: {max_requests: 0}\n" + good, "from 1 to 16384"},
      {"gateway: {request_timeout: 0s}\n" + good, "more than 0s"},
      {good + "    inputs: {x: {shape: [1]}}\n", "it needs a dtype"},
      {good + "  q: {stages: [{name: a, handler: echo}]}\n", "'a' is defined on line 3"},
      {WithStages(""), "it needs a list of stages"},
      {WithStages("a"), "no pipeline defines 'a'"},
      {WithStages("{name: a}"), "needs a name and a handler"},
      {WithStages("{name: a b, handler: echo}"), "expected a name"},
      {WithStages("{name: a, handler: ech}"), "expected echo, delay"},
      {WithStages("{name: a, handler: echo}, a"), "in this pipeline twice"},
      {WithStages("{name: a, handler: echo, options: {x: 1}}"), "echo takes none"},
      {WithStages("{name: a, handler: echo, replicas: [r, r]}"), "already a replica"},
      {WithStages("{name: gateway, handler: echo}"), "the gateway's name"}};
  for (const auto& one : cases)
    EXPECT_TRUE(Raises<ConfigError>([&] { ReadSpec(one.first); }, {one.second})) << one.first;
}

TEST(Spec, RefusesACycleThatSeveralPipelinesMakeTogether) {
  const std::string two = WithStages("{name: a, handler: echo}, {name: b, handler: echo}") +
                          "  q: {stages: [b, {name: c, handler: echo}]}\n";
  EXPECT_EQ(ReadSpec(two + "  r: {stages: [a, c]}\n").pipelines.size(), 3);
  EXPECT_TRUE(Raises<ConfigError>([&] { ReadSpec(two + "  r: {stages: [c, a]}\n"); },
                                  {"'a' comes before 'c'", "deadlock"}));
}

}  // namespace
}  // namespace tensorferry::pipeline
