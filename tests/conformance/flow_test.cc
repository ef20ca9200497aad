// Order, filters, credit, and sends that do not block.

#include <poll.h>

#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include "conformance/fixture.h"

namespace tensorferry::testing {
namespace {

// Mixes messages that are embedded with ones that are not.
std::uint64_t SizeOf(std::uint64_t index) {
  return index % 3 == 0 ? 300 * kKiB + index : 64 + index;
}

TEST_P(Conformance, KeepsOrderAcrossSizesAndBlockingModes) {
  for (std::uint64_t i = 0; i < 200; ++i) Send(SizeOf(i), i, {.blocking = i % 5 > 1});
  for (std::uint64_t i = 0; i < 200; ++i) ASSERT_TRUE(Receives(SizeOf(i), i));
  sender().Flush();
  EXPECT_FALSE(receiver().TryRecv());
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, KeepsOrderAcrossWaysOfNamingTheReceiver) {
  Send(64 * kMiB, 1, {.blocking = false});
  ASSERT_TRUE(Eventually([&] { return !sender().peers().empty(); }));
  sender().Send(sender().peers()[0].peer, {Source(8, 2)});
  EXPECT_TRUE(Receives(64 * kMiB, 1));
  EXPECT_TRUE(Receives(8, 2));
}

TEST_P(Conformance, FiltersByRequestKeyAndSender) {
  Endpoint other = NewReceiver("other");
  Send(kMiB, 1, {.request_id = "a", .key = "k"});
  Send(kMiB, 2, {.request_id = "b", .key = "k"});
  Send(kMiB, 3, {.request_id = "a", .key = "v"});
  Send(kMiB, 4, {.request_id = "c"}).Wait();
  for (const std::uint64_t seed : {5, 6}) {
    other.Send(receiver().address(), {Source(8, seed)}, {.request_id = "a", .key = "v"}).Wait();
  }

  EXPECT_FALSE(receiver().TryRecv({.request_id = "b", .key = "v"}));
  EXPECT_TRUE(Receives(8, 5, {.sender = "other"}));
  EXPECT_TRUE(Receives(8, 6, {.request_id = "a", .sender = other.address()}));
  EXPECT_TRUE(Receives(kMiB, 3, {.request_id = "a", .key = "v"}));
  EXPECT_TRUE(Receives(kMiB, 4, {.key = ""}));
  const Message second = Recv({.request_id = "b"});
  EXPECT_TRUE(Holds(second["x"], kMiB, 2));
  EXPECT_TRUE(Receives(kMiB, 1, {.sender = second.sender()}));
}

TEST_P(Conformance, WaitsForCreditBeforeStaging) {
  receiver_config.inbox_max = 2 * kMiB;
  Send(kMiB, 1);
  Send(kMiB, 2).Wait();
  const double staged = copies() ? 0 : 2;
  EXPECT_TRUE(Reaches(sender(), "arena_live_slots", staged));
  EXPECT_TRUE(Raises<Timeout>([&] { Send(kMiB / 4, 9, {.request_id = "r", .timeout = 20ms}); },
                              {"'receiver'", "'r'", "inbox.max", "2 MiB"}));
  EXPECT_GT(sender().stats().at("backpressure_seconds_total"), 0);

  // Larger than the whole inbox, so it passes only once that is empty.
  const Delivery large = Send(5 * kMiB, 3, {.blocking = false});
  EXPECT_TRUE(Raises<Timeout>([&] { large.WaitStaged(20ms); }));
  EXPECT_EQ(sender().stats().at("arena_live_slots"), staged);
  const Message held = Recv();  // Credit returns at Recv, though the view lives on.
  EXPECT_TRUE(Receives(kMiB, 2));
  EXPECT_TRUE(Receives(5 * kMiB, 3));
  large.Wait();
  EXPECT_FALSE(receiver().TryRecv());
}

TEST_P(Conformance, StagesABacklogOfSmallMessagesRatherThanFillTheHeap) {
  constexpr std::uint64_t kEmbedded = 1024;
  constexpr std::uint64_t kMessages = kEmbedded + 100;
  for (std::uint64_t i = 0; i < kMessages; ++i) Send(16 * kKiB, i);
  sender().Flush();
  EXPECT_TRUE(Reaches(copies() ? receiver() : sender(), "arena_live_slots", kMessages - kEmbedded));
  for (std::uint64_t i = 0; i < kMessages; ++i) ASSERT_TRUE(Receives(16 * kKiB, i));
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, DelaysOnlyThePeerThatStalls) {
  receiver_config.inbox_max = kMiB;
  Endpoint stalled = NewReceiver("stalled");
  sender().Send(stalled.address(), {Source(kMiB, 1)});
  const Delivery waiting = sender().Send(stalled.address(), {Source(kMiB, 2)}, {.blocking = false});
  for (std::uint64_t seed = 3; seed < 9; ++seed) {
    Send(kMiB, seed, {.blocking = seed % 2 == 0});
    EXPECT_TRUE(Receives(kMiB, seed));
  }
  EXPECT_FALSE(waiting.staged());
  for (const std::uint64_t seed : {1, 2})
    EXPECT_TRUE(Holds(stalled.Recv({.timeout = kPatient})["x"], kMiB, seed));
}

TEST_P(Conformance, HoldsTheSourcesOfANonBlockingSendUntilStaged) {
  std::weak_ptr<const void> source;
  std::promise<bool> delivered;
  const Delivery delivery = [&] {
    const TensorRef tensor = Source(8 * kMiB, 1);
    source = tensor.owner;
    return sender().Send(receiver().address(), {tensor}, {.blocking = false});
  }();
  delivery.OnDone([&](const std::optional<Error>& failure) { delivered.set_value(!failure); });
  delivery.WaitStaged();
  EXPECT_TRUE(Eventually([&] { return source.expired(); }));
  EXPECT_TRUE(delivered.get_future().get());
  EXPECT_TRUE(delivery.done());
  EXPECT_TRUE(Receives(8 * kMiB, 1, {.timeout = 0s}));
}

TEST_P(Conformance, ServesManyThreadsAtOnce) {
  constexpr std::uint64_t kThreads = 4;
  constexpr std::uint64_t kMessages = 100;
  receiver_config.inbox_max = 2 * kMiB;
  sender();
  receiver();
  std::vector<std::jthread> threads;
  for (std::uint64_t thread = 0; thread < kThreads; ++thread) {
    const std::string request = std::to_string(thread);
    threads.emplace_back([=, this] {
      for (std::uint64_t i = 0; i < kMessages; ++i)
        Send(SizeOf(i), thread * kMessages + i, {.request_id = request});
    });
    threads.emplace_back([=, this] {
      for (std::uint64_t i = 0; i < kMessages; ++i)
        EXPECT_TRUE(Receives(SizeOf(i), thread * kMessages + i, {.request_id = request}));
    });
  }
  threads.clear();
  EXPECT_TRUE(AllSlotsReturn());
}

TEST_P(Conformance, SendsToItself) {
  receiver().Send(receiver().address(), {Source(kMiB, 1)}).Wait();
  EXPECT_TRUE(Receives(kMiB, 1));
  EXPECT_TRUE(Reaches(receiver(), "arena_live_slots", 0));
  receiver().Close();
}

TEST_P(Conformance, KeepsOrderWhenBothSidesDialAtOnce) {
  sender();
  receiver();
  std::jthread other_way([&] {
    for (std::uint64_t i = 0; i < 50; ++i)
      receiver().Send(sender().address(), {Source(SizeOf(i), i)});
  });
  for (std::uint64_t i = 0; i < 50; ++i) Send(SizeOf(i), i);
  for (std::uint64_t i = 0; i < 50; ++i) {
    ASSERT_TRUE(Receives(SizeOf(i), i));
    ASSERT_TRUE(Holds(sender().Recv({.timeout = kPatient})["x"], SizeOf(i), i));
  }
}

TEST_P(Conformance, AnswersASenderThatDoesNotListen) {
  sender_config.listen.clear();
  Send(kKiB, 1);
  receiver().Send(Recv().sender(), {Source(3 * kMiB, 2)});
  const Message answer = sender().Recv({.sender = receiver().address(), .timeout = kPatient});
  EXPECT_EQ(answer.path(), path());
  EXPECT_TRUE(Holds(answer["x"], 3 * kMiB, 2));
}

TEST_P(Conformance, MakesItsDescriptorReadableWhileAMessageWaits) {
  pollfd inbox{.fd = receiver().fileno(), .events = POLLIN};
  EXPECT_EQ(::poll(&inbox, 1, 0), 0);
  Send(kMiB, 1);
  Send(kMiB, 2);
  for (const std::uint64_t seed : {1, 2}) {
    ASSERT_EQ(::poll(&inbox, 1, 60'000), 1);
    EXPECT_TRUE(Receives(kMiB, seed, {.timeout = 0s}));
  }
  EXPECT_EQ(::poll(&inbox, 1, 0), 0);
  receiver().Close();
  EXPECT_EQ(::poll(&inbox, 1, 0), 1);
}

TEST_P(Conformance, CountsAsDeliveredWhatAReceiverTookJustBeforeClosing) {
  for (std::uint64_t i = 0; i < 10; ++i) {
    Endpoint brief = NewReceiver("brief");
    const Delivery delivery = sender().Send(brief.address(), {Source(SizeOf(i), i)});
    EXPECT_TRUE(Holds(brief.Recv({.timeout = kPatient})["x"], SizeOf(i), i));
    brief.Close();
    delivery.Wait();
  }
  EXPECT_TRUE(Reaches(sender(), "arena_live_slots", 0));
  EXPECT_TRUE(Eventually([&] { return sender().peers().empty(); }));
}

}  // namespace
}  // namespace tensorferry::testing
