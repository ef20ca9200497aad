#include <sysexits.h>

#include <csignal>
#include <iterator>
#include <sstream>

#include "cli/program.h"
#include "config/settings.h"

namespace tensorferry::testing {
namespace {

class CommandLine : public ProgramTest {
 protected:
  // The words of each indented line under `heading`.
  static std::vector<Strings> Section(const std::string& help, const std::string& heading) {
    std::istringstream lines(help.substr(help.find("\n" + heading) + 1));
    std::string line;
    std::getline(lines, line);
    std::vector<Strings> section;
    while (std::getline(lines, line) && line.starts_with("  ")) {
      std::istringstream words(line);
      section.emplace_back(std::istream_iterator<std::string>(words),
                           std::istream_iterator<std::string>());
    }
    return section;
  }

  // The group that `recv` ends up in.
  std::string Group(const Strings& flags) const {
    const Running receiver = StartReceiver(flags);
    const std::string address = receiver->AwaitLine("listening at local://");
    receiver->Signal(SIGTERM);
    EXPECT_TRUE(receiver->Exits(0));
    return address.substr(0, address.find('/'));
  }
};

TEST_F(CommandLine, PrintsItsVersion) {
  EXPECT_EQ(Output(0, {"--version"}), "tensorferry " TENSORFERRY_VERSION "\n");
}

TEST_F(CommandLine, EveryCommandHasExamplesThatParse) {
  const std::string help = Output(0, {"--help"});
  EXPECT_FALSE(Contains(help, "demo-sender"));
  const std::vector<Strings> commands = Section(help, "Commands:");
  ASSERT_GE(commands.size(), 4);
  for (const Strings& command : commands) {
    const std::string own_help = Output(0, {command.front(), "--help"});
    const std::vector<Strings> examples = Section(own_help, "Example");
    ASSERT_FALSE(examples.empty()) << own_help;
    if (!Contains(own_help, "--config")) continue;
    for (Strings example : examples) {
      // Settings are read once the rest has parsed, and before anything runs.
      example.erase(example.begin());
      example.insert(example.end(), {"--config", "absent.yaml"});
      EXPECT_TRUE(Contains(Output(EX_CONFIG, example), ".yaml': ENOENT"));
    }
  }
}

TEST_F(CommandLine, EverySettingIsAFlag) {
  const std::string help = Output(0, {"recv", "--help"});
  for (const config::Setting& setting : config::Settings()) {
    EXPECT_TRUE(Contains(help, "  " + config::FlagName(setting) + " "));
  }
  EXPECT_TRUE(Contains(help, "127.0.0.1:9464"));
}

TEST_F(CommandLine, MistakesInUsageExitWith64) {
  EXPECT_TRUE(Contains(Output(EX_USAGE, {}), "a command is required"));
  EXPECT_TRUE(Contains(Output(EX_USAGE, {"sned"}), "the nearest is send"));
  EXPECT_TRUE(Contains(Output(EX_USAGE, {"recv", "decode"}), "--out is required"));
  EXPECT_TRUE(Contains(Output(EX_USAGE, {"send", "decode"}), "FILE"));
  EXPECT_TRUE(Contains(Output(EX_USAGE, {"bench", "--arena-mx=1GiB"}), "nearest is --arena-max"));
  for (const char* count : {"0", "-1", "1x", "99999999999999999999999"}) {
    EXPECT_TRUE(
        Contains(Output(EX_USAGE, {"recv", "d", "--out", "o", "--count", count}), "--count"));
  }
}

TEST_F(CommandLine, BadSettingsExitWith78) {
  EXPECT_TRUE(Contains(Output(EX_CONFIG, {"demo", "--arena-max", "lots"}), "'lots'"));
  EXPECT_TRUE(Contains(Output(EX_CONFIG, {"demo", "--checksum=perhaps"}), "'perhaps'"));
  Write("typo.yaml", "arena:\n  maxx: 1GiB\n");
  EXPECT_TRUE(Contains(Output(EX_CONFIG, {"demo", "--config", "typo.yaml"}), "arena.max"));
  launch_.variables["TENSORFERRY_TTL"] = "soon";
  EXPECT_TRUE(Contains(Output(EX_CONFIG, {"demo"}), "TENSORFERRY_TTL"));
}

TEST_F(CommandLine, FlagsBeatVariablesWhichBeatTheFile) {
  Write("a.yaml", "group: named-by-variable\n");
  Write("b.yaml", "group: named-by-flag\n");
  EXPECT_EQ(Group({}), "default");
  launch_.variables["TENSORFERRY_CONFIG"] = "a.yaml";
  EXPECT_EQ(Group({}), "named-by-variable");
  EXPECT_EQ(Group({"--config", "b.yaml"}), "named-by-flag");
  launch_.variables["TENSORFERRY_GROUP"] = "variable";
  EXPECT_EQ(Group({"--config", "b.yaml"}), "variable");
  EXPECT_EQ(Group({"--group", "flag", "--checksum", "--config", "b.yaml"}), "flag");
}

}  // namespace
}  // namespace tensorferry::testing
