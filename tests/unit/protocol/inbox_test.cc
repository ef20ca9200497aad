#include "protocol/inbox/inbox.h"

#include <gmock/gmock.h>

#include <string>

namespace tensorferry::protocol {
namespace {

using ::testing::HasSubstr;

constexpr Duration kTtl = std::chrono::seconds(1);

InboundMessage Message(const std::string& sender, const std::string& request_id,
                       Duration ttl = kTtl) {
  return {.sender = std::make_shared<Peer>(Peer{.name = sender}),
          .header = std::make_shared<MessageHeader>(MessageHeader{.request_id = request_id}),
          .ttl = ttl};
}

InboundMessage Gap(const std::string& sender, const std::string& request_id) {
  InboundMessage message = Message(sender, request_id);
  message.gap = PeerLost("lost");
  return message;
}

void AddGaps(Inbox& inbox, std::size_t count) {
  const InboundMessage gap = Gap("flood", "later");
  for (std::size_t i = 0; i < count; ++i) inbox.Add(InboundMessage(gap), Time());
}

std::string GapText(const std::optional<InboundMessage>& message) {
  return message && message->gap ? message->gap->what() : "no gap";
}

TEST(Inbox, KeepsEveryGapUpToItsBound) {
  Inbox inbox;
  inbox.Add(Gap("a", "first"), Time());
  AddGaps(inbox, Inbox::kMaxGaps - 1);
  EXPECT_EQ(GapText(inbox.Take({.request_id = "first"})), "lost");
}

TEST(Inbox, PastTheBoundMergesEachSendersOldestGapsAheadOfItsMessages) {
  Inbox inbox;
  inbox.Add(Message("a", "kept"), Time());
  for (const char* sender : {"a", "b", "a", "a", "b"}) inbox.Add(Gap(sender, "early"), Time());
  AddGaps(inbox, Inbox::kMaxGaps);

  EXPECT_THAT(GapText(inbox.Take({.sender_name = "a"})), HasSubstr("3 messages from 'a'"));
  EXPECT_THAT(GapText(inbox.Take({})), HasSubstr("2 messages from 'b'"));
  EXPECT_EQ(inbox.Take({})->header->request_id, "kept");
  EXPECT_EQ(inbox.TakeRequest("later").size(), Inbox::kMaxGaps);
  EXPECT_TRUE(inbox.empty());
}

TEST(Inbox, CountsAfreshOnceAMergedGapIsTaken) {
  Inbox inbox;
  AddGaps(inbox, Inbox::kMaxGaps + 5);
  EXPECT_THAT(GapText(inbox.Take({})), HasSubstr("5 messages"));
  AddGaps(inbox, 2);
  EXPECT_THAT(GapText(inbox.Take({})), HasSubstr("2 messages"));
  EXPECT_EQ(GapText(inbox.Take({})), "lost");
}

TEST(Inbox, BoundsTheMergedGapsOfManySenders) {
  Inbox inbox;
  for (int i = 0; i < 3000; ++i) inbox.Add(Gap(std::to_string(i), "early"), Time());
  AddGaps(inbox, Inbox::kMaxGaps);
  EXPECT_EQ(inbox.TakeRequest("early").size(), MergedGaps::kMaxSenders + 1);
  EXPECT_THAT(GapText(inbox.Take({.sender_name = "2999"})),
              HasSubstr("1976 messages from several senders"));
}

TEST(Inbox, AMergedGapIsStillFoundOnceByItsRequestOrKey) {
  Inbox inbox;
  InboundMessage gap = Gap("a", "r");
  gap.header = std::make_shared<MessageHeader>(MessageHeader{.request_id = "r", .key = "k"});
  inbox.Add(std::move(gap), Time());
  inbox.Add(Message("a", "r"), Time());
  AddGaps(inbox, Inbox::kMaxGaps);

  EXPECT_FALSE(inbox.Take({.request_id = "other"}));
  EXPECT_FALSE(inbox.Take({.request_id = "r", .key = "other"}));
  EXPECT_FALSE(inbox.Take({.request_id = "r", .sender_name = "b"}));
  EXPECT_THAT(GapText(inbox.Take({.key = "k"})), HasSubstr("from 'a'"));
  EXPECT_THAT(GapText(inbox.Take({.request_id = "r", .key = "k"})), HasSubstr("from 'a'"));
  EXPECT_THAT(GapText(inbox.Take({.request_id = "r"})), HasSubstr("from 'a'"));
  EXPECT_FALSE(inbox.Take({.request_id = "r"}).value().gap);
}

TEST(Inbox, AMessageThatIsPutBackKeepsItsPlaceAndItsExpiry) {
  Inbox inbox;
  for (const char* request : {"a", "b", "c", "b"}) inbox.Add(Message("s", request), Time());
  inbox.PutBack(inbox.Take({.request_id = "b"}).value());
  EXPECT_EQ(inbox.next_expiry(), Time() + kTtl);
  EXPECT_EQ(inbox.Peek({.request_id = "b"})->serial, 2U);
  for (std::uint64_t serial = 1; serial <= 4; ++serial)
    EXPECT_EQ(inbox.Take({}).value().serial, serial);
}

TEST(Inbox, ExpiryLeavesAGapInPlaceAndCanTipItPastTheBound) {
  Inbox inbox;
  AddGaps(inbox, Inbox::kMaxGaps);
  inbox.Add(Message("a", "r", 2 * kTtl), Time());
  inbox.Add(Message("a", "r"), Time());
  inbox.Expire(Time() + kTtl,
               [](InboundMessage& message) { message.BecomeGap(Expired("expired")); });

  EXPECT_EQ(inbox.messages(), 1U);
  EXPECT_EQ(inbox.next_expiry(), Time() + 2 * kTtl);
  EXPECT_THAT(GapText(inbox.Take({})), HasSubstr("from 'flood'"));
  EXPECT_FALSE(inbox.Take({.request_id = "r"})->gap);
  EXPECT_EQ(GapText(inbox.Take({.request_id = "r"})), "expired");
}

}  // namespace
}  // namespace tensorferry::protocol
