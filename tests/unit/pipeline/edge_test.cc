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

  static pb::Party PartyOf(const Service& service) { return ToParty(service.self()); }

  Config ServiceConfig() const {
    Config config = sandbox_.config();
    config.log_level = LogLevel::kError;
    return config;
  }

  // An edge to a route's only stage, which has these replicas.
  EdgeSender SenderTo(const std::vector<pb::Party>& replicas) {
    pb::Route route;
    pb::Hop& hop = *route.add_hops();
    for (const pb::Party& replica : replicas) *hop.add_replicas() = replica;
    return {from_,
            {"r", route, 0, PartyOf(from_), base::Clock::now() + std::chrono::minutes(1),
             [](const Failure&) {}}};
  }

  Arrival Next() {
    const Message message = to_.endpoint().Recv({.timeout = std::chrono::seconds(30)});
    pb::Envelope envelope;
    EXPECT_TRUE(envelope.ParseFromString(message.meta()));
    return {envelope.data(), message};
  }

  testing::Sandbox sandbox_;
  Service from_{"from", ServiceConfig()};
  Service to_{"to", ServiceConfig()};
  EdgeReceiver receiver_;
};

TEST_F(Edge, NumbersItsMessagesAndSendsTheRouteOnlyWithTheFirst) {
  EdgeSender sender = SenderTo({PartyOf(to_)});
  sender.Send({PatternTensor(8, 1)}, "first");
  sender.Send({}, "second");
  sender.End();
  std::vector<std::string> metas;
  for (std::uint64_t serial = 0; serial < 3; ++serial) {
    const Arrival arrival = Next();
    EXPECT_EQ(arrival.data.serial(), serial);
    EXPECT_EQ(arrival.data.has_route(), serial == 0);
    const std::optional<Message> message = receiver_.Accept(arrival.data, arrival.message);
    metas.push_back(message ? message->meta() : "the end");
  }
  EXPECT_THAT(metas, ::testing::ElementsAre("first", "second", "the end"));
  EXPECT_EQ(receiver_.sender().name, "from");
}

TEST_F(Edge, TheEndRevealsALostLastMessage) {
  EdgeSender sender = SenderTo({PartyOf(to_)});
  sender.Send({}, "lost");
  sender.End();
  Next();
  const Arrival end = Next();
  EXPECT_TRUE(testing::Raises<Failure>([&] { receiver_.Accept(end.data, end.message); },
                                       {"from 'from' was lost"}));
}

TEST_F(Edge, ASendThatThrowsUsesNoNumber) {
  EdgeSender sender = SenderTo({PartyOf(to_)});
  EXPECT_THROW(sender.Send({PatternTensor(8, 1), PatternTensor(8, 1)}, ""), InvalidArgument);
  sender.Send({}, "");
  const Arrival arrival = Next();
  EXPECT_EQ(arrival.data.serial(), 0);
  EXPECT_TRUE(arrival.data.has_route());
}

TEST_F(Edge, CreditEqualsWhatTheSenderChargedAndComesOnceHalfIsDue) {
  EdgeSender sender = SenderTo({PartyOf(to_)});
  std::uint64_t charged = 0;
  for (int i = 1; i <= 8; ++i) {
    charged += sender.Send({PatternTensor(kEdgeCreditBytes / 8, i)}, "meta");
    const Arrival arrival = Next();
    const auto credit = receiver_.Take("r", *receiver_.Accept(arrival.data, arrival.message));
    ASSERT_EQ(credit.has_value(), i % 4 == 0) << i;
    if (!credit) continue;
    EXPECT_EQ(credit->request(), "r");
    EXPECT_EQ(credit->credit().bytes(), std::exchange(charged, 0));
  }
}

TEST_F(Edge, PassesOverAReplicaThatHasNotAnswered) {
  Service silent("silent", ServiceConfig());
  from_.NoteUnanswered(silent.self().instance);
  EdgeSender sender = SenderTo({PartyOf(silent), PartyOf(to_)});
  sender.Send({}, "");
  EXPECT_EQ(sender.receiver()->name(), "to");
  EXPECT_TRUE(Next().data.has_route());
}

}  // namespace
}  // namespace tensorferry::pipeline
