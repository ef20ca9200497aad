// What does not depend on the path: names, addresses, bad arguments and closing.

#include <gtest/gtest.h>
#include <pthread.h>

#include <filesystem>
#include <future>
#include <limits>

#include "support/errors.h"
#include "support/pattern.h"
#include "support/sandbox.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::testing {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

class EndpointTest : public ::testing::Test {
 protected:
  static ::testing::AssertionResult Crosses(Endpoint& from, const Target& to, Endpoint& receiver) {
    from.Send(to, {PatternTensor(kMiB, 1)});
    return HasPattern(receiver.Recv({.timeout = 60s})["x"].bytes(), kMiB, 1);
  }

  Sandbox node;
  Config config = node.config();
};

TEST_F(EndpointTest, TreatsAnyNameAndGroupAsText) {
  config.group = "..";
  const std::string name = std::string("../../x \"\n\xff\0", 12) + std::string(900, 'n');
  Endpoint receiver(name, config);
  Endpoint neighbour({}, config);
  Endpoint outsider({}, node.config());
  EXPECT_NE(neighbour.name(), outsider.name());
  EXPECT_TRUE(Crosses(neighbour, name, receiver));
  EXPECT_TRUE(Crosses(outsider, receiver.address(), receiver));
  EXPECT_NE(neighbour.metrics_text().find(R"(peer="../../x \"\\x0a\\xff\\x00n)"),
            std::string::npos);
}

TEST_F(EndpointTest, MeetsInARunDirTooLongForASocketAddress) {
  config.run_dir = node.shm.path() + "/" + std::string(200, 'd');
  Endpoint receiver("b", config);
  Endpoint sender("a", config);
  EXPECT_TRUE(Crosses(sender, "b", receiver));
  sender.Close();
  receiver.Close();
  EXPECT_TRUE(std::filesystem::is_empty(config.run_dir));
}

TEST_F(EndpointTest, ListensOnHostNamesAndIpv6) {
  Endpoint sender("a", config);
  for (const std::string host : {"localhost", "[::1]"}) {
    config.listen = "tcp://" + host + ":0";
    Endpoint receiver("b", config);
    EXPECT_TRUE(receiver.address().starts_with("tcp://" + host + ":"));
    EXPECT_TRUE(Crosses(sender, receiver.address(), receiver));
  }
}

TEST_F(EndpointTest, AdvertisesTheBoundPortUnlessGivenOne) {
  config.listen = "tcp://127.0.0.1:0";
  config.advertise = "tcp://localhost";
  const Endpoint first("a", config);
  EXPECT_GT(std::stoi(first.address().substr(std::string_view("tcp://localhost:").size())), 1023);
  config.advertise = "tcp://localhost:7";
  EXPECT_EQ(Endpoint("b", config).address(), "tcp://localhost:7");

  config.listen = first.address();
  EXPECT_TRUE(Raises<ConfigError>([&] { Endpoint("b", config); }, {"listen", "EADDRINUSE"}));
  config.listen = "127.0.0.1:5000";
  EXPECT_TRUE(Raises<ConfigError>([&] { Endpoint("b", config); }, {"listen", "tcp://HOST:PORT"}));
}

TEST_F(EndpointTest, KnowsAClosedPeerByTheAddressThatWasDialled) {
  Endpoint client("a", config);
  config.listen = "tcp://127.0.0.1:0";
  config.advertise = "tcp://localhost";
  Endpoint server("b", config);
  const std::string dialled =
      "tcp://127.0.0.1" + server.address().substr(server.address().rfind(':'));
  client.Send(dialled, {});
  server.Send(server.Recv({.timeout = 60s}).sender(), {}, {.meta = "last"});
  server.Close();
  EXPECT_EQ(client.Recv({.sender = dialled, .timeout = 60s}).meta(), "last");
  EXPECT_TRUE(Raises<PeerLost>([&] { client.Recv({.sender = dialled, .timeout = 60s}); }));
}

TEST_F(EndpointTest, DelaysWorkWhileTheSystemRefusesThreads) {
  Endpoint receiver("b", config);
  Endpoint sender("a", config);
  // No stack of this size can be mapped.
  pthread_attr_t usual;
  pthread_attr_t impossible;
  ::pthread_getattr_default_np(&usual);
  ::pthread_attr_init(&impossible);
  ::pthread_attr_setstacksize(&impossible, std::size_t{1} << 60U);
  ASSERT_EQ(::pthread_setattr_default_np(&impossible), 0);
  const Delivery delivery = sender.Send("b", {}, {.meta = "late", .blocking = false});
  ::pthread_setattr_default_np(&usual);
  ::pthread_attr_destroy(&usual);
  ::pthread_attr_destroy(&impossible);
  delivery.Wait();
  EXPECT_EQ(receiver.Recv().meta(), "late");
}

TEST_F(EndpointTest, RefusesWhatIsNoAddress) {
  Endpoint sender("a", config);
  for (const char* to :
       {"", "tcp://", "tcp://127.0.0.1", "tcp://127.0.0.1:0", "tcp://127.0.0.1:65536",
        "tcp://::1:80", "tcp://[::1:80", "tcp://a;b:80", "ipc:///tmp/x", "local://only-a-group"}) {
    EXPECT_TRUE(Raises<InvalidArgument>([&] { sender.Send(to, {}); })) << to;
  }
  EXPECT_TRUE(Raises<InvalidArgument>([&] { sender.SendToAll({}, {}); }));
  EXPECT_TRUE(Raises<InvalidArgument>(
      [&] {
        sender.SendToAll({"a", sender.address()}, {});
      },
      {"twice"}));
  EXPECT_TRUE(Raises<Timeout>([&] { sender.Send("absent", {}, {.timeout = 10ms}); },
                              {"no endpoint 'absent'", "'default'"}));
}

TEST_F(EndpointTest, RefusesWhatIsPastALimitBeforeWaitingForAnyone) {
  Endpoint sender("a", config);
  const char byte = 0;
  constexpr auto kHuge = std::numeric_limits<std::int64_t>::max();
  const auto refuses = [&](const std::vector<TensorRef>& tensors, std::string_view cause,
                           const SendOptions& options = {}) {
    return Raises<InvalidArgument>([&] { sender.Send("absent", tensors, options); }, {cause});
  };
  EXPECT_TRUE(refuses(std::vector<TensorRef>(65537), "65536"));
  EXPECT_TRUE(refuses({{"x", &byte, kUInt8, std::vector<std::int64_t>(33, 1)}}, "rank"));
  EXPECT_TRUE(refuses({{std::string(1025, 'n'), &byte}}, "1024"));
  EXPECT_TRUE(refuses({{"x", &byte, kUInt8, {64 * kGiB + 1}}}, "64 GiB"));
  EXPECT_TRUE(refuses({{"x", &byte, kUInt8, {kHuge, kHuge}}}, "overflows"));
  EXPECT_TRUE(refuses({{"x", &byte, kUInt8, {-1}}}, "-1"));
  EXPECT_TRUE(refuses({{"x", &byte, kUInt8, {4}, {kHuge}}}, "strides"));
  EXPECT_TRUE(refuses({{"x", &byte, kUInt8, {1}, {1, 1}}}, "strides"));
  EXPECT_TRUE(refuses({{"x", &byte, {17, 4}, {2}, {2}}}, "dense"));
  EXPECT_TRUE(refuses({{"x", nullptr}}, "null"));
  EXPECT_TRUE(refuses({{"x", &byte}, {"x", &byte}}, "two tensors"));
  EXPECT_TRUE(refuses({}, "request_id", {.request_id = std::string(1025, 'r')}));
  EXPECT_TRUE(refuses({}, "meta", {.meta = std::string(16 * kMiB + 1, 'm')}));
  EXPECT_TRUE(refuses({}, "ttl", {.ttl = 0s}));
  EXPECT_TRUE(Raises<InvalidArgument>([&] { sender.Get("not a ticket"); }, {"not a ticket"}));
  EXPECT_EQ(sender.stats().at("arena_mapped_bytes"), 0);
}

TEST_F(EndpointTest, LendsEvenSmallMessagesWhenInlineIsForbidden) {
  config.paths = {Path::kShm};
  Endpoint receiver("b", config);
  Endpoint sender("a", node.config());
  sender.Send("b", {PatternTensor(8, 1)});
  const Message message = receiver.Recv({.timeout = 60s});
  EXPECT_EQ(message.path(), Path::kShm);
  EXPECT_TRUE(HasPattern(message["x"].bytes(), 8, 1));

  config.paths = {Path::kInline};
  EXPECT_TRUE(Raises<ConfigError>([&] { Endpoint("c", config).Send("b", {PatternTensor(8, 1)}); },
                                  {"'b'", "paths"}));
}

TEST_F(EndpointTest, ReportsAFailureOnceAndOnlyIfNobodyHasSeenIt) {
  Endpoint sender("a", config);
  const auto fail = [&](const char* to) {
    return sender.Send(to, {}, {.timeout = 1ms, .blocking = false});
  };
  EXPECT_TRUE(Raises<Timeout>([&] { fail("seen").Wait(60s); }, {"'seen'"}));
  std::promise<ErrorCode> code;
  fail("called").OnDone(
      [&](const std::optional<Error>& failure) { code.set_value(failure.value().code()); });
  EXPECT_EQ(code.get_future().get(), ErrorCode::kTimeout);
  sender.Flush();
  fail("unseen");
  EXPECT_TRUE(Raises<Expired>([&] { sender.Flush(); }, {"'unseen'"}));
  sender.Close();
}

TEST_F(EndpointTest, WakesEveryWaitingCallAtClose) {
  Endpoint endpoint("a", config);
  const Endpoint owner("owner", config);
  auto receive = std::async(std::launch::async, [&] { endpoint.Recv(); });
  auto send = std::async(std::launch::async,
                         [&] { endpoint.Send("absent", {}, {.timeout = Duration::max()}); });
  auto get = std::async(std::launch::async, [&] { endpoint.Get("owner", "never"); });
  const Delivery deferred = endpoint.Send("absent too", {}, {.blocking = false});
  ASSERT_TRUE(Eventually([&] { return endpoint.peers().size() == 1; }));

  EXPECT_TRUE(Raises<Closed>([&] { endpoint.Close(10ms); }, {"under way"}));
  for (auto* call : {&receive, &send, &get})
    EXPECT_TRUE(Raises<Closed>([&] { call->get(); }, {"'a'"}));
  EXPECT_TRUE(Raises<Closed>([&] { deferred.Wait(); }));
  EXPECT_TRUE(Raises<Closed>([&] { endpoint.Empty({1}, kUInt8); }));
  EXPECT_EQ(endpoint.stats().at("arena_mapped_bytes"), 0);
  endpoint.Close();
}

TEST_F(EndpointTest, MayBeDestroyedByItsOwnCallback) {
  auto sender = std::make_unique<Endpoint>("a", config);
  std::promise<void> destroyed;
  sender->Send("b", {}, {.blocking = false}).OnDone([&](const std::optional<Error>&) {
    sender.reset();
    destroyed.set_value();
  });
  const Endpoint receiver("b", config);
  destroyed.get_future().get();
  EXPECT_EQ(Endpoint("a", config).name(), "a");
}

TEST_F(EndpointTest, AChannelThatEitherSideLeavesOutIsPassedOverWithTheReason) {
  Endpoint sender("sender", config);
  config.Set("channels", "chunked");
  Endpoint receiver("receiver", config);
  EXPECT_TRUE(Crosses(sender, "receiver", receiver));
  EXPECT_EQ(sender.peers().at(0).channel, "chunked");
  EXPECT_EQ(sender.peers().at(0).reason, "its `channels` setting leaves out shm");
  EXPECT_EQ(sender.stats().at("path_fallbacks_total"), 1);

  config.Set("channels", "shm, pigeon");
  EXPECT_TRUE(Raises<ConfigError>([&] { Endpoint("other", config); }, {"'pigeon'", "chunked"}));
  config.Set("channels", "chunked");
  config.Set("paths", "shm");
  EXPECT_TRUE(Raises<ConfigError>([&] { Endpoint("other", config); }, {"channels", "`paths`"}));
}

}  // namespace
}  // namespace tensorferry::testing
