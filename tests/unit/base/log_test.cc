#include "base/log.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <nlohmann/json.hpp>
#include <vector>

namespace tensorferry::base {
namespace {

using namespace std::chrono_literals;

class Logging : public ::testing::Test {
 protected:
  ~Logging() override {
    SetLogLevel(LogLevel::kInfo);
    SetLogFormat(LogFormat::kText);
    SetLogSink(nullptr);
  }

  static std::string Written(LogLevel level, std::string_view message) {
    ::testing::internal::CaptureStderr();
    Log(level, "{}", message);
    return ::testing::internal::GetCapturedStderr();
  }
};

TEST_F(Logging, TextIsOneLineWithTimeLevelAndProcess) {
  EXPECT_THAT(
      Written(LogLevel::kWarning, "a\nb {}"),
      ::testing::MatchesRegex(R"([-0-9]+T[:.0-9]+Z warning tensorferry\[[0-9]+\]: a\\x0ab \{\})"
                              "\n"));
}

TEST_F(Logging, JsonStaysValidForAnyBytes) {
  SetLogFormat(LogFormat::kJson);
  const auto line = nlohmann::json::parse(Written(LogLevel::kError, "\"q\" \\ \n\xff \u00e9"));
  EXPECT_EQ(line["level"].get<std::string>(), "error");
  EXPECT_EQ(line["pid"].get<int>(), ::getpid());
  EXPECT_EQ(line["message"].get<std::string>(), "\"q\" \\ \\x0a\\xff \u00e9");
}

TEST_F(Logging, LevelFilters) {
  EXPECT_EQ(Written(LogLevel::kDebug, "hidden"), "");
  SetLogLevel(LogLevel::kDebug);
  EXPECT_NE(Written(LogLevel::kDebug, "shown"), "");
  SetLogLevel(LogLevel::kOff);
  EXPECT_EQ(Written(LogLevel::kError, "hidden"), "");
}

TEST_F(Logging, ASinkReplacesStderrUntilRemoved) {
  std::vector<std::string> lines;
  SetLogSink([&](LogLevel, std::string_view line) { lines.emplace_back(line); });
  EXPECT_EQ(Written(LogLevel::kInfo, "first"), "");
  SetLogSink(nullptr);
  EXPECT_NE(Written(LogLevel::kInfo, "second"), "");
  EXPECT_THAT(lines, ::testing::ElementsAre("first"));
}

TEST(RateLimit, AllowsOneEventAnInterval) {
  RateLimit limit(10s);
  EXPECT_TRUE(limit.Allow(Time(0s)));
  EXPECT_FALSE(limit.Allow(Time(9s)));
  EXPECT_TRUE(limit.Allow(Time(10s)));
}

}  // namespace
}  // namespace tensorferry::base
