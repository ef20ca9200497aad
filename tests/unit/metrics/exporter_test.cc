#include "metrics/exporter.h"

#include <gmock/gmock.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <future>
#include <optional>
#include <stdexcept>

#include "metrics/listener.h"
#include "support/child.h"
#include "support/errors.h"
#include "support/sandbox.h"

namespace tensorferry::metrics {
namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;
using testing::Refusal;
using ::testing::StartsWith;

constexpr const char* kAnyPort = "127.0.0.1:0";

std::string Shell(const std::string& command) {
  // NOLINTNEXTLINE(bugprone-command-processor): the pipelines are this file's own.
  const std::unique_ptr<FILE, int (*)(FILE*)> pipe(::popen(command.c_str(), "r"), ::pclose);
  std::string output;
  for (int c = 0; (c = std::fgetc(pipe.get())) != EOF;) output += static_cast<char>(c);
  return output;
}

std::string Curl(const std::string& address, const std::string& path) {
  return "curl --silent --globoff --noproxy '*' http://" + address + path;
}

// The body, then the status. "000" when nobody answers.
std::string Get(const std::string& address, const std::string& path, const std::string& more = "") {
  return Shell(Curl(address, path) + " --write-out '%{http_code}' " + more);
}

Probes Named(const std::string& name) {
  return {.snapshot = [name] { return Snapshot{.endpoint = name}; },
          .healthy = [] { return true; },
          .ready = [] { return true; }};
}

TEST(Exporter, PromtoolAcceptsALiveScrapeOfSeveralEndpoints) {
  std::string every_byte;
  for (int c = 0; c < 256; ++c) every_byte += static_cast<char>(c);
  Snapshot full{.endpoint = every_byte, .group = "\\"};
  for (Labelled* values :
       {&full.pinned_bytes, &full.pin_failures_total, &full.spills_total, &full.sent_bytes_total,
        &full.received_bytes_total, &full.held_bytes, &full.path_fallbacks_total, &full.peer_up,
        &full.channel_peers, &full.errors_total}) {
    *values = {{every_byte, 1}, {"plain", 2}};
  }
  full.transfer_seconds["shm"].Observe(std::chrono::milliseconds(3));
  const Exporter first(kAnyPort, {.snapshot = [&] { return full; }});
  const Exporter second(kAnyPort, Named("prefill"));

  ASSERT_THAT(Get(first.address(), "/metrics"), AllOf(HasSubstr("plain"), HasSubstr("prefill")));
  EXPECT_EQ(Shell(Curl(first.address(), "/metrics") + " | promtool check metrics 2>&1; echo $?"),
            "0\n");
}

TEST(Exporter, HealthAndReadinessNeedEveryEndpoint) {
  std::atomic<bool> healthy = true;
  std::atomic<bool> ready = false;
  const Exporter steady(kAnyPort, Named("steady"));
  const Exporter other(
      kAnyPort, {.healthy = [&] { return healthy.load(); }, .ready = [&] { return ready.load(); }});
  EXPECT_EQ(Get(steady.address(), "/healthz"), "ok\n200");
  EXPECT_EQ(Get(steady.address(), "/readyz"), "not ready\n503");
  healthy = false;
  ready = true;
  EXPECT_EQ(Get(steady.address(), "/healthz"), "not healthy\n503");
  EXPECT_EQ(Get(steady.address(), "/readyz?verbose"), "ok\n200");
}

TEST(Exporter, AnswersOtherRequestsWithAStatus) {
  Probes probes = Named("a");
  probes.snapshot = []() -> Snapshot { throw std::runtime_error("broken"); };
  const Exporter exporter(kAnyPort, probes);
  EXPECT_EQ(Get(exporter.address(), "/metrics"), "broken\n500");
  EXPECT_THAT(Get(exporter.address(), "/"), EndsWith("404"));
  EXPECT_THAT(Get(exporter.address(), "/healthz", "--request DELETE"), EndsWith("405"));
  EXPECT_THAT(Get(exporter.address(), "/healthz", "--head"), EndsWith("\r\n\r\n200"));
}

TEST(Exporter, AServerLastsAsLongAsItsEndpoints) {
  std::optional<Exporter> first(std::in_place, kAnyPort, Named("first"));
  const std::string address = first->address();
  std::optional<Exporter> second(std::in_place, address, Named("prefill"));
  first.reset();
  EXPECT_THAT(Get(address, "/metrics"), AllOf(HasSubstr("prefill"), Not(HasSubstr("first"))));
  second.reset();
  const Exporter successor(address, Named("third"));
  EXPECT_THAT(Get(address, "/metrics"), AllOf(HasSubstr("third"), Not(HasSubstr("prefill"))));
}

TEST(Exporter, ListensOnIpv6AndByName) {
  const Exporter six("[::1]:0", Named("six"));
  EXPECT_THAT(six.address(), StartsWith("[::1]:"));
  EXPECT_EQ(Get(six.address(), "/healthz"), "ok\n200");
  const Exporter named("localhost:0", Named("named"));
  EXPECT_THAT(named.address(), StartsWith("127.0.0.1:"));
}

TEST(Exporter, RefusesAMalformedAddress) {
  for (const char* text : {"", "9464", ":9464", "*:9464", "127.0.0.1", "127.0.0.1:", "::1:9464",
                           "127.0.0.1:65536", "127.0.0.1:80s", "http://127.0.0.1:9464"}) {
    EXPECT_THAT(Refusal([&] { const Exporter exporter(text, {}); }),
                HasSubstr("expected HOST:PORT"))
        << text;
  }
}

TEST(Exporter, ABusyPortIsAConfigError) {
  const Listener other_program = Listener::Bind(ListenAddress::Resolve(kAnyPort));
  const std::string address = other_program.address.ToString();
  EXPECT_THAT(Refusal([&] { const Exporter exporter(address, {}); }),
              HasSubstr(address + ": EADDRINUSE"));
}

TEST(Exporter, DestructionWaitsForARunningProbe) {
  std::promise<void> release;
  const auto released = release.get_future();
  std::atomic<bool> entered = false;
  std::atomic<bool> finished = false;
  std::optional<Exporter> slow(std::in_place, kAnyPort, Probes{.ready = [&] {
                                 entered = true;
                                 released.wait();
                                 return finished = true;
                               }});
  const Exporter keeper(kAnyPort, Named("keeper"));
  auto request = std::async(std::launch::async, Get, keeper.address(), "/readyz", "");
  EXPECT_TRUE(testing::Eventually([&] { return entered.load(); }));
  auto destroyed = std::async(std::launch::async, [&] {
    slow.reset();
    return finished.load();
  });
  EXPECT_EQ(destroyed.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  release.set_value();
  EXPECT_TRUE(destroyed.get());
  EXPECT_EQ(request.get(), "ok\n200");
}

TEST(Exporter, LeavesSigpipeAsItWas) {
  const auto original = std::signal(SIGPIPE, SIG_DFL);
  const Exporter exporter(kAnyPort, Named("a"));
  EXPECT_EQ(Get(exporter.address(), "/healthz"), "ok\n200");
  EXPECT_EQ(std::signal(SIGPIPE, original), SIG_DFL);
}

TEST(Exporter, AForkedChildNeitherKeepsThePortNorStopsTheServer) {
  std::optional<Exporter> exporter(std::in_place, kAnyPort, Named("parent"));
  const std::string address = exporter->address();
  const auto holds_port = [&] {
    return Shell("ss --listening --tcp --numeric --processes src " + address)
               .find("pid=" + std::to_string(::getpid()) + ",") != std::string::npos;
  };
  ASSERT_TRUE(holds_port());
  EXPECT_EQ(testing::ExitCodeOfChild([&] {
              const bool held = holds_port();
              exporter.reset();
              return held ? 1 : 0;
            }),
            0);
  EXPECT_EQ(Get(address, "/healthz"), "ok\n200");
}

}  // namespace
}  // namespace tensorferry::metrics
