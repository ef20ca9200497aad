#include "tensorferry/config.h"

#include <gmock/gmock.h>

#include <map>
#include <vector>

#include "support/errors.h"
#include "support/sandbox.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::Refusal;

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment.
class ConfigSources : public ::testing::Test {
 protected:
  ~ConfigSources() override {
    for (const std::string& name : variables_) ::unsetenv(name.c_str());
    SetLogSink(nullptr);
  }

  std::string Write(const std::string& text) const {
    const std::string path = dir_.path() + "/settings.yaml";
    std::ofstream(path, std::ios::binary) << text;
    return path;
  }

  void Export(const std::string& name, const std::string& value) {
    ::setenv(variables_.emplace_back(name).c_str(), value.c_str(), 1);
  }

  testing::TempDir dir_;
  Config config_;

 private:
  std::vector<std::string> variables_;
};
// NOLINTEND(concurrency-mt-unsafe)

TEST_F(ConfigSources, AFileReadsTheSameHoweverItWasSaved) {
  const std::string clean = "arena:\n  max: 1GiB\npaths: [file, inline]\nttl: 5m\n";
  std::string utf16 = "\xff\xfe";
  for (const char c : clean) utf16.append({c, '\0'});
  for (const std::string& text : std::vector<std::string>{
           clean, utf16, "\xef\xbb\xbf" + clean, "---\n" + clean + "---\n", clean + "spill:\n",
           "# Old.\rarena:\r\u00a0\u00a0max:\u00a01GiB\rpaths: file inline\rttl: 5m\r",
           "# Big.\r\narena.max: 1GiB # Yes.\r\n\r\npaths:\r\n- file\r\n- inline\r\nttl: 300\r\n",
           R"({"arena": {"max": 1073741824}, "paths": "file,inline", "ttl": "5m"})"}) {
    Config config;
    config.ApplyFile(Write(text));
    EXPECT_EQ(config.arena_max, kGiB) << text;
    EXPECT_THAT(config.paths, ElementsAre(Path::kFile, Path::kInline));
    EXPECT_EQ(config.ttl, 5min);
  }
}

TEST_F(ConfigSources, AnEmptyFileChangesNothingAndNullUnsets) {
  config_.listen = "tcp://127.0.0.1:0";
  for (const char* text : {"", "\xef\xbb\xbf", "# Nothing.\n", "---\n", "{}"}) {
    config_.ApplyFile(Write(text));
    EXPECT_NE(config_.listen, "");
  }
  config_.ApplyFile(Write("listen: null\n"));
  EXPECT_EQ(config_.listen, "");
}

TEST_F(ConfigSources, AMistakeInAFileGivesItsLineAndChangesNothing) {
  const std::map<std::string, std::string> mistakes = {
      {"arena:\n  mxa: 1g\n", "line 3: unknown setting 'arena.mxa'. The nearest is arena.max"},
      {"areena:\n  idle: 1s\n", "line 2: unknown setting 'areena.idle'. The nearest is arena.idle"},
      {"arena: 1g\n", "line 2: unknown setting 'arena'. The nearest is arena.max"},
      {"\r\nttl: soon\r\n", "line 3: ttl: expected a duration"},
      {"ttl:\n", "line 2: ttl: expected a duration such as 30s, 250ms or 1m30s, not an empty"},
      {"ttl: [1, 2]\n", "line 2: ttl: expected a single value"},
      {"paths: {shm: true}\n", "line 2: paths: expected a list"},
      {"group: again\n", "line 2: group is already set on line 1"},
      {"pin.max: 1\npin:\n  max: 2\n", "line 4: pin.max is already set on line 2"},
      {"listen: \"tcp://a\nttl: 5s\n", "line 3: not valid YAML: the file ends inside quotes"},
      {"paths: [shm\n", "not valid YAML"},
      {"arena: &self {max: *self}\n", "line 2: this alias is inside the value that it names"},
      {"pin:\n\tmax: 1\n", "line 3: not valid YAML: indent with spaces, not tabs"},
      {"```\n", "line 2: not valid YAML: unknown token in '```'"},
      {"[a]: b\n", "line 2: expected the name of a setting"},
      {"---\nttl: 5s\n", "line 3: expected one YAML document"},
  };
  for (const auto& mistake : mistakes) {
    const std::string path = Write("group: changed\n" + mistake.first);
    EXPECT_THAT(Refusal([&] { config_.ApplyFile(path); }),
                AllOf(HasSubstr(path), HasSubstr(mistake.second)));
    EXPECT_EQ(config_.group, "default");
  }
}

TEST_F(ConfigSources, WhatIsNotASettingsFileIsRefused) {
  const auto refusal = [&](const std::string& path) {
    return Refusal([&] { config_.ApplyFile(path); });
  };
  EXPECT_THAT(refusal(dir_.path()), HasSubstr("Is a directory"));
  EXPECT_THAT(refusal(dir_.path() + "/absent"), HasSubstr("No such file"));
  EXPECT_THAT(refusal("/dev/zero"), HasSubstr("larger than 1 MiB"));
  EXPECT_THAT(refusal(Write("ttl=5s\n")), HasSubstr("'key: value'"));
  EXPECT_THAT(refusal(Write(",")), HasSubstr("YAML"));
  EXPECT_THAT(refusal(Write(std::string(5000, '['))), HasSubstr("not valid YAML"));
}

TEST_F(ConfigSources, VariablesBeatTheFileThatTheyName) {
  Export("TENSORFERRY_CONFIG", Write("ttl: 1s\ngroup: blue\n"));
  Export("TENSORFERRY_TTL", "2s");
  Export("TENSORFERRY_GROUP", "");
  const Config config = Config::FromEnvironment();
  EXPECT_EQ(config.ttl, 2s);
  EXPECT_EQ(config.group, "blue");
}

TEST_F(ConfigSources, ABadVariableIsNamedAndChangesNothing) {
  Export("TENSORFERRY_GROUP", "blue");
  Export("TENSORFERRY_ARENA_MAX", "big");
  EXPECT_THAT(Refusal([&] { config_.ApplyEnvironment(); }),
              HasSubstr("TENSORFERRY_ARENA_MAX (arena.max): expected a size"));
  EXPECT_EQ(config_.group, "default");
  Export("TENSORFERRY_CONFIG", dir_.path());
  EXPECT_THAT(Refusal(Config::FromEnvironment), HasSubstr("TENSORFERRY_CONFIG: cannot read"));
}

TEST_F(ConfigSources, AnUnknownVariableWarnsOnceUnlessKubernetesSetIt) {
  std::vector<std::string> lines;
  SetLogSink([&](LogLevel, std::string_view line) { lines.emplace_back(line); });
  Export("TENSORFERRY_ARENA_MAXX", "1g");
  Export("TENSORFERRY_PORT", "tcp://127.0.0.1:80");
  Export("TENSORFERRY_SERVICE_HOST", "127.0.0.1");
  Export("TENSORFERRY_GATEWAY_PORT", "tcp://127.0.0.1:80");
  Export("TENSORFERRY_GATEWAY_PORT_80_TCP_PROTO", "tcp");
  Export("TENSORFERRY_GATEWAY_SERVICE_PORT_GRPC", "80");
  config_.ApplyEnvironment();
  config_.ApplyEnvironment();
  EXPECT_THAT(lines, ElementsAre("ignoring the unknown variable 'TENSORFERRY_ARENA_MAXX'. "
                                 "The nearest is TENSORFERRY_ARENA_MAX"));
}

}  // namespace
}  // namespace tensorferry
