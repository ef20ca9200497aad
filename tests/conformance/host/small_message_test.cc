// Streams of small messages, which share frames, templates and reused memory.

#include <sys/resource.h>

#include <algorithm>
#include <thread>

#include "conformance/fixture.h"

namespace tensorferry::testing {
namespace {

// Message `i` of a stream in which shapes come in runs, and return after they have been forgotten.
struct Varied {
  explicit Varied(int i)
      : seed(i),
        size(std::uint64_t{4} * (i / 7 % 40)),
        options{"request " + std::string(i % 50, 'r'), std::to_string(i), std::string(i % 3, 'm')},
        tensor(PatternTensor(size, seed, i / 5 % 2 == 0 ? "x" : "y")) {
    // The same bytes can have several types and shapes.
    if (i / 3 % 2 == 0) return;
    tensor.dtype = i / 6 % 2 == 0 ? kInt32 : kFloat32;
    tensor.shape = {static_cast<std::int64_t>(size / 4), 1};
    if (i / 12 % 2 == 0) std::ranges::reverse(tensor.shape);
  }

  void Expect(const Message& message) const {
    EXPECT_EQ(message.request_id(), options.request_id);
    EXPECT_EQ(message.key(), options.key);
    EXPECT_EQ(message.meta(), options.meta);
    ASSERT_EQ(message.size(), 1);
    const Tensor got = message.at(0);
    EXPECT_EQ(got.name(), tensor.name);
    EXPECT_EQ(got.dtype(), tensor.dtype);
    EXPECT_TRUE(std::ranges::equal(got.shape(), tensor.shape));
    EXPECT_TRUE(HasPattern(got.bytes(), size, seed));
  }

  std::uint64_t seed;
  std::uint64_t size;
  SendOptions options;
  TensorRef tensor;
};

TEST_P(Conformance, AStreamOfManyShapesArrivesAsSentAndWhatIsKeptNeverChanges) {
  constexpr int kCount = 3000;
  constexpr int kAtOnce = 300;
  receiver_config.checksum = GetParam().same_node;
  std::vector<Varied> sent;
  sent.reserve(kCount);
  for (int i = 0; i < kCount; ++i) sent.emplace_back(i);
  std::vector<std::pair<int, Message>> kept;
  for (int first = 0; first < kCount && !HasFailure(); first += kAtOnce) {
    for (int i = first; i < first + kAtOnce; ++i)
      sender().Send(receiver().address(), {sent[i].tensor}, sent[i].options);
    sender().Flush();
    // The last is taken first, which has all the others indexed.
    const bool backwards = first / kAtOnce % 2 == 0;
    for (int n = 0; n < kAtOnce; ++n) {
      const int i = first + (backwards ? kAtOnce - 1 - n : n);
      const Message message = Recv({.key = sent[i].options.key});
      sent[i].Expect(message);
      if (i % 11 == 0) kept.emplace_back(i, message);
    }
  }
  for (const auto& [i, message] : kept) sent[i].Expect(message);
}

TEST_P(Conformance, TheEndOfABurstArrivesThoughItsSenderMakesNoFurtherCall) {
  sender_config.peer_timeout = receiver_config.peer_timeout = 1h;  // A ping would carry it too.
  const std::vector<TensorRef> tensors = {PatternTensor(128, 1)};
  const Target to = receiver().address();
  for (int length = 40; length > 0; --length) {
    for (int i = 0; i < length; ++i) sender().Send(to, tensors);
    for (int i = 0; i < length; ++i) ASSERT_TRUE(Receives(128, 1, {.timeout = 4s}));
  }
}

TEST_P(Conformance, EachMessageOfABurstKeepsItsOwnTtlAndRequest) {
  const std::vector<TensorRef> tensors = {PatternTensor(128, 1)};
  const Target to = receiver().address();
  receiver().Cancel("cancelled");
  std::vector<Delivery> deliveries;
  deliveries.reserve(60);
  for (int i = 0; i < 60; ++i) {
    deliveries.push_back(sender().Send(
        to, tensors,
        {.request_id = i % 3 == 2 ? "cancelled" : "kept", .ttl = i % 3 == 0 ? 1ms : 1h}));
  }
  for (int i = 0; i < 60; ++i) {
    if (i % 3 == 0) continue;
    const std::optional<Error> outcome = deliveries[i].Outcomes().front();
    EXPECT_EQ(outcome && outcome->code() == ErrorCode::kCancelled, i % 3 == 2);
  }
  EXPECT_TRUE(Reaches(receiver(), "expired_total", 20));
  for (int i = 0; i < 20; ++i) {
    EXPECT_TRUE(Raises<Expired>([&] { Recv(); }));
    EXPECT_TRUE(Receives(128, 1));
  }
  EXPECT_FALSE(receiver().TryRecv());
  EXPECT_TRUE(Raises<Expired>([&] {
    for (int i = 0; i < 6000; ++i, std::this_thread::sleep_for(10ms)) sender().Flush();
  }));
}

TEST_P(Conformance, MessagesOfOtherRequestsDoNotWakeAWaitingThread) {
  constexpr int kMessages = 1000;
  constexpr int kWaiters = 6;
  Send(128, 0);
  ASSERT_TRUE(Receives(128, 0));
  std::vector<std::int64_t> sleeps(kWaiters);
  {
    std::vector<std::jthread> waiters;
    waiters.reserve(kWaiters);
    for (int i = 0; i < kWaiters; ++i) {
      waiters.emplace_back([&, i] {
        const std::string name = "idle " + std::to_string(i);
        EXPECT_TRUE(Receives(128, i, i % 2 == 0 ? RecvOptions{name} : RecvOptions{.key = name}));
        rusage usage{};
        ::getrusage(RUSAGE_THREAD, &usage);
        sleeps[i] = usage.ru_nvcsw;
      });
    }
    for (int i = 0; i < kMessages; ++i) {
      Send(128, 7, {.request_id = "busy"});
      EXPECT_TRUE(Receives(128, 7, {.request_id = "busy"}));
    }
    for (int i = 0; i < kWaiters; ++i) {
      const std::string name = "idle " + std::to_string(i);
      Send(128, i, {name, name});
    }
  }
  // One of them may have read the sockets in place of the progress thread.
  std::ranges::sort(sleeps);
  EXPECT_LT(sleeps[kWaiters - 2], kMessages / 4);
}

}  // namespace
}  // namespace tensorferry::testing
