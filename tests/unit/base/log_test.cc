#include "base/log.h"

#include <gmock/gmock.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/check.h"
#include "base/stderr_writer.h"
#include "support/child.h"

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

// Standard error becomes a pipe that nobody reads yet. Returns its reading end.
int RedirectStderr() {
  std::array<int, 2> ends{};
  if (::pipe(ends.data()) != 0 || ::dup2(ends[1], STDERR_FILENO) < 0) std::abort();
  ::close(ends[1]);
  return ends[0];
}

TEST_F(Logging, EachLineIsWrittenOrCountedWhenNobodyReads) {
  const auto body = [] {
    constexpr std::uint64_t kLines = 3000;
    const int reader = RedirectStderr();
    for (std::uint64_t i = 0; i < kLines; ++i) LogLine(LogLevel::kInfo, std::string(1000, 'x'));
    std::uint64_t written = 0;
    std::array<char, 4096> part{};
    while (written + DroppedLogLines() < kLines) {
      written +=
          std::count(part.data(), part.data() + ::read(reader, part.data(), part.size()), '\n');
    }
    return DroppedLogLines() > 0 && written + DroppedLogLines() == kLines ? 0 : 1;
  };
  EXPECT_EQ(testing::ExitCodeOfChild(body), 0);
}

TEST_F(Logging, AReaderThatHasGoneRaisesNoSigpipe) {
  const auto body = [] {
    ::close(RedirectStderr());
    LogLine(LogLevel::kInfo, "lost");
    FlushStderr();
    return DroppedLogLines() == 1 ? 0 : 1;
  };
  EXPECT_EQ(testing::ExitCodeOfChild(body), 0);
}

TEST_F(Logging, QueuedLinesComeOutBeforeAFailedCheck) {
  std::array<int, 2> ends{};
  ASSERT_EQ(::pipe(ends.data()), 0);
  const pid_t child = ::fork();
  if (child == 0) {
    ::prctl(PR_SET_DUMPABLE, 0);
    ::dup2(ends[1], STDERR_FILENO);
    for (int i = 0; i < 200; ++i) Log(LogLevel::kInfo, "{:>1000}", i);
    ::raise(SIGSTOP);
    CheckFailed("the condition", "file.cc", 1);
  }
  ::close(ends[1]);
  ::waitpid(child, nullptr, WUNTRACED);
  ::kill(child, SIGCONT);
  std::string text;
  std::array<char, 4096> part{};
  for (ssize_t size = 0; (size = ::read(ends[0], part.data(), part.size())) > 0;) {
    text.append(part.data(), size);
  }
  ::close(ends[0]);
  ::waitpid(child, nullptr, 0);
  EXPECT_THAT(text, ::testing::EndsWith(
                        " 199\ntensorferry: internal check failed at file.cc:1: the condition\n"));
}

TEST(RateLimit, AllowsOneEventAnInterval) {
  RateLimit limit(10s);
  EXPECT_TRUE(limit.Allow(Time(0s)));
  EXPECT_FALSE(limit.Allow(Time(9s)));
  EXPECT_TRUE(limit.Allow(Time(10s)));
}

}  // namespace
}  // namespace tensorferry::base
