#include "pipeline/edge.h"

#include <gmock/gmock.h>

#include <chrono>

#include "support/errors.h"
#include "support/pattern.h"
#include "support/sandbox.h"

namespace tensorferry::pipeline {
namespace {

using testing::PatternTensor;

class Edge : public ::testing::Test {
 protected:
  struct Arrival {
    pb::Data data;
    Message message;
  };

  Config ServiceConfig() const {
    Config config = sandbox_.config();
    config.log_level = LogLevel::kError;
    return config;
  }

  // The first edge leads to the route's only stage.
  static EdgeSetup NewSetup() {
    pb::Route route;
    route.add_stages()->set_name("a");
    route.add_edges()->set_from(1);
    return {"r", route, base::Clock::now() + kPatience, [](const pb::Step&, const Failure&) {}};
  }

  static pb::Direct DirectTo(const Service& replica, std::uint32_t attempt) {
    pb::Direct direct;
    *direct.mutable_step() = StepOf(0, attempt);
    *direct.mutable_replica() = ToParty(replica.self());
    return direct;
  }

  static Arrival Next(Service& replica) {
    const Message message = replica.endpoint().Recv({.timeout = kPatience});
    pb::Envelope envelope;
    EXPECT_TRUE(envelope.ParseFromString(message.meta()));
    return {envelope.data(), message};
  }

  static constexpr Duration kPatience = std::chrono::seconds(30);
  testing::Sandbox sandbox_;
  Service from_{"from", ServiceConfig(), kPatience};
  Service to_{"to", ServiceConfig(), kPatience};
  const EdgeSetup setup_ = NewSetup();
  EdgeSender sender_{from_, setup_, 0};
  EdgeReceiver receiver_{"$client", kStageWindow};
};

TEST_F(Edge, NumbersItsMessagesAndSendsTheRouteOnlyWithTheFirst) {
  sender_.Send({PatternTensor(8, 1)}, "first", nullptr);
  sender_.Direct(DirectTo(to_, 1));
  sender_.Grant(0);
  sender_.Send({}, "second", nullptr);
  sender_.End();
  std::vector<std::string> metas;
  for (std::uint64_t serial = 0; serial < 3; ++serial) {
    const Arrival arrival = Next(to_);
    EXPECT_EQ(arrival.data.serial(), serial);
    EXPECT_EQ(arrival.data.has_route(), serial == 0);
    const std::optional<Message> message = receiver_.Accept(arrival.data, arrival.message);
    metas.push_back(message ? message->meta() : "the end");
  }
  EXPECT_THAT(metas, ::testing::ElementsAre("first", "second", "the end"));
  EXPECT_EQ(receiver_.sender().name, "from");
}

TEST_F(Edge, TheEndRevealsALostLastMessage) {
  sender_.Direct(DirectTo(to_, 1));
  sender_.Send({}, "lost", nullptr);
  sender_.End();
  Next(to_);
  const Arrival end = Next(to_);
  EXPECT_TRUE(testing::Raises<Failure>([&] { receiver_.Accept(end.data, end.message); },
                                       {"from 'from' was lost"}));
}

TEST_F(Edge, ASendThatThrowsUsesNoNumber) {
  sender_.Direct(DirectTo(to_, 1));
  EXPECT_THROW(sender_.Send({PatternTensor(8, 1), PatternTensor(8, 1)}, "", nullptr),
               InvalidArgument);
  sender_.Send({}, "", nullptr);
  const Arrival arrival = Next(to_);
  EXPECT_EQ(arrival.data.serial(), 0);
  EXPECT_TRUE(arrival.data.has_route());
}

TEST_F(Edge, BlocksAtItsWindowAndTheReceiversCreditOpensItAgain) {
  sender_.Direct(DirectTo(to_, 1));
  for (int round = 0; round < 3; ++round) {
    int sent = 0;
    while (!sender_.is_blocked())
      sender_.Send({PatternTensor(kStageWindow / 8, ++sent)}, "meta", nullptr);
    EXPECT_EQ(sent, round == 0 ? 9 : 8);
    for (int i = 1; i <= 8; ++i) {
      const Arrival arrival = Next(to_);
      const std::uint64_t credit = receiver_.Read(*receiver_.Accept(arrival.data, arrival.message));
      ASSERT_EQ(credit != 0, i % 4 == 0) << i;
      if (credit != 0) sender_.Grant(credit);
    }
  }
}

TEST_F(Edge, SendsWhatItKeepsToEachNewReceiverWithTheBytesOfTheSend) {
  for (const std::uint64_t size : {std::uint64_t{100}, kMiB}) {
    std::vector<std::byte> source(size, std::byte{7});
    const Buffer buffer = from_.endpoint().Empty({static_cast<std::int64_t>(size)}, kUInt8);
    std::ranges::fill(buffer.bytes(), std::byte{7});
    sender_.Send({{"x", source.data(), kUInt8, {static_cast<std::int64_t>(size)}}}, "", nullptr);
    sender_.Send({buffer.Ref("x")}, "", nullptr);
    std::ranges::fill(source, std::byte{0});
    std::ranges::fill(buffer.bytes(), std::byte{0});
  }
  Service other("other", ServiceConfig(), kPatience);
  std::uint32_t attempt = 0;
  for (Service* replica : {&to_, &other, &to_}) {
    sender_.Direct(DirectTo(*replica, ++attempt));
    sender_.Direct(DirectTo(from_, attempt - 1));  // Old news.
    for (int serial = 0; serial < 4; ++serial) {
      const Arrival arrival = Next(*replica);
      EXPECT_EQ(arrival.data.serial(), serial);
      EXPECT_EQ(arrival.data.step().attempt(), attempt);
      EXPECT_EQ(std::ranges::count(arrival.message["x"].bytes(), std::byte{7}),
                serial < 2 ? 100 : kMiB);
    }
  }
  sender_.Grant(0);
  EXPECT_TRUE(
      testing::Eventually([&] { return from_.endpoint().stats().at("arena_live_slots") == 0; }));
}

}  // namespace
}  // namespace tensorferry::pipeline
