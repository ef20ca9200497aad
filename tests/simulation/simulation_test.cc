#include <fmt/core.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <tuple>

#include "simulation/model/simulator.h"

namespace tensorferry::simulation {
namespace {

std::uint64_t FromEnvironment(const char* name, std::uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoull(text);
}

// Says how to replay the current seed if the process aborts or faults.
class LastWords {
 public:
  LastWords() {
    struct sigaction action {};
    action.sa_handler = Say;
    ::sigaction(SIGABRT, &action, &on_abort);
    ::sigaction(SIGSEGV, &action, &on_fault);
  }
  ~LastWords() { Restore(); }

  static inline std::string text;

 private:
  static void Restore() {
    ::sigaction(SIGABRT, &on_abort, nullptr);
    ::sigaction(SIGSEGV, &on_fault, nullptr);
  }
  // On return the signal comes again, to whoever had it before.
  static void Say(int /*signal*/) {
    std::ignore = ::write(STDERR_FILENO, text.data(), text.size());
    Restore();
  }

  static inline struct sigaction on_abort, on_fault;
};

TEST(Simulation, KeepsThePromises) {
  const std::uint64_t first = FromEnvironment("SIMULATION_FIRST_SEED", 1);
  const std::uint64_t count = FromEnvironment("SIMULATION_SEEDS", SIMULATION_QUICK_SHARE);
  const bool trace = FromEnvironment("SIMULATION_TRACE", 0) != 0;
  const LastWords last_words;
  Simulator simulator;
  for (std::uint64_t seed = first; seed - first < count; ++seed) {
    LastWords::text = fmt::format(
        "To replay: SIMULATION_FIRST_SEED={} SIMULATION_SEEDS=1 SIMULATION_TRACE=1 {} "
        "--gtest_filter='*Promises'\n",
        seed, ::testing::internal::GetArgvs().front());
    const std::string failure = simulator.Run(seed, trace);
    if (!failure.empty()) FAIL() << "seed " << seed << ": " << failure << '\n' << LastWords::text;
  }
  fmt::print("{} seeds passed, in which there were:\n", count);
  for (const auto& [situation, times] : simulator.tally()) {
    fmt::print("{:12} {}\n", times, situation);
  }
}

TEST(Simulation, ReachesTheSituationsThatMatter) {
  Simulator simulator;
  const auto missing = [&] {
    std::string names;
    for (const char* situation : {"embedded",
                                  "batch of one",
                                  "batch of several",
                                  "lent",
                                  "pulled",
                                  "read remotely",
                                  "read that fell back to chunks",
                                  "bytes that changed in flight",
                                  "bytes that landed after an abort",
                                  "provisional offer committed",
                                  "provisional offer retracted",
                                  "loan that had to be pulled",
                                  "loan released unopened",
                                  "no credit",
                                  "message overtaken",
                                  "room found out of turn",
                                  "delivered",
                                  "peer_lost",
                                  "cancelled",
                                  "exhausted",
                                  "discarded",
                                  "gap of a lost message",
                                  "gap of an expired message",
                                  "gap of unknown size",
                                  "gap of unknown size, for one request",
                                  "accepted send that failed",
                                  "unread message reported to the sender",
                                  "expiry reported to the sender",
                                  "ticket read",
                                  "part of a ticket read",
                                  "call abandoned",
                                  "peer lost",
                                  "peer gone",
                                  "goodbye"}) {
      if (!simulator.tally().contains(situation)) names += fmt::format("{}; ", situation);
    }
    return names;
  };
  for (std::uint64_t seed = 1; seed <= 1000 && !missing().empty(); ++seed) {
    simulator.Run(seed, false);
  }
  EXPECT_EQ(missing(), "");
}

TEST(Simulation, ASeedRunsTheSameEachTime) {
  Simulator simulator;
  const auto trace_of = [&](std::uint64_t seed) {
    ::testing::internal::CaptureStdout();
    simulator.Run(seed, true);
    return ::testing::internal::GetCapturedStdout();
  };
  const std::string first = trace_of(7);
  EXPECT_TRUE(trace_of(8) != first);
  EXPECT_TRUE(trace_of(7) == first);
}

}  // namespace
}  // namespace tensorferry::simulation
