#include "protocol/codec.h"

#include <gtest/gtest.h>

#include <limits>
#include <string>

#include "protocol/limits.h"
#include "support/errors.h"
#include "tensorferry/wire/v1/wire.pb.h"
#include "unit/protocol/samples.h"

namespace tensorferry::protocol {
namespace {

using testing::Raises;

constexpr std::uint64_t kMost = std::numeric_limits<std::uint64_t>::max();

std::string LongName() { return std::string(kMaxNameBytes + 1, 'n'); }

void DecodeAny(pb::MessageDescriptor& descriptor) { DecodeHeader(descriptor); }
void DecodeAny(const auto& message) { Decode(message); }

// Whether a sound message is taken, and is refused once `spoil` has been at it.
template <typename Message, typename Refusal = Corrupt>
::testing::AssertionResult Refuses(const auto& sample, std::string_view why, const auto& spoil) {
  Message sound;
  Encode(sample, sound);
  Message spoilt = sound;
  DecodeAny(sound);
  spoil(spoilt);
  return Raises<Refusal>([&] { DecodeAny(spoilt); }, {why});
}

TEST(Codec, RefusesAMalformedTable) {
  const auto refuses = [](std::string_view why, void (*spoil)(pb::Tensors&)) {
    return Refuses<pb::MessageDescriptor>(
        SampleMessage(), why,
        [&](pb::MessageDescriptor& descriptor) { spoil(*descriptor.mutable_tensors()); });
  };
  EXPECT_TRUE(refuses("differ in length", [](auto& t) { t.add_dtypes(1); }));
  EXPECT_TRUE(refuses("differ in length", [](auto& t) { t.clear_offsets(); }));
  EXPECT_TRUE(refuses("differ in length", [](auto& t) { t.clear_ranks(); }));
  EXPECT_TRUE(refuses("too short", [](auto& t) { t.mutable_names()->set_sizes(0, ~0U); }));
  EXPECT_TRUE(refuses("too short", [](auto& t) { t.set_ranks("\xff\x01"); }));
  EXPECT_TRUE(refuses("too long", [](auto& t) { t.add_extents(1); }));
  EXPECT_TRUE(refuses("too long", [](auto& t) { t.mutable_names()->set_text("abcd"); }));
  EXPECT_TRUE(refuses("extent -1", [](auto& t) { t.set_extents(0, -1); }));
  EXPECT_TRUE(refuses("overflows", [](auto& t) { t.set_extents(0, 1LL << 62); }));
  EXPECT_TRUE(refuses("no bits", [](auto& t) { t.set_dtypes(0, 0); }));
  EXPECT_TRUE(refuses("64 GiB", [](auto& t) { t.set_offsets(1, kMost); }));
  EXPECT_TRUE(refuses("65537", [](auto& t) { t.mutable_dtypes()->Resize(kMaxTensors + 1, 1); }));
}

TEST(Codec, RefusesADescriptorThatContradictsItselfOrALimit) {
  const auto refuses = [](std::string_view why, void (*spoil)(pb::MessageDescriptor&)) {
    return Refuses<pb::MessageDescriptor>(SampleMessage(), why, spoil);
  };
  EXPECT_TRUE(refuses("request_id", [](auto& p) { p.set_request_id(LongName()); }));
  EXPECT_TRUE(refuses("key", [](auto& p) { p.set_key(LongName()); }));
  EXPECT_TRUE(refuses("meta", [](auto& p) { p.mutable_meta()->resize(kMaxMetaBytes + 1); }));
  EXPECT_TRUE(refuses("its size", [](auto& p) { p.set_size(4); }));
  EXPECT_TRUE(refuses("credit", [](auto& p) { p.set_cost(5); }));
  EXPECT_TRUE(refuses("credit", [](auto& p) { p.set_cost(kMost); }));
}

TEST(Codec, RefusesAMalformedTicketRequest) {
  const auto refuses = [](std::string_view why, void (*spoil)(pb::TicketRequest&)) {
    return Refuses<pb::TicketRequest>(SampleRequest(), why, spoil);
  };
  EXPECT_TRUE(refuses("verb", [](auto& a) { a.clear_verb(); }));
  EXPECT_TRUE(
      refuses("verb", [](auto& a) { a.set_verb(static_cast<pb::TicketRequest::Verb>(5)); }));
  EXPECT_TRUE(refuses("key", [](auto& a) { a.set_key(LongName()); }));
  EXPECT_TRUE(refuses("selection", [](auto& a) { a.add_bounds(0); }));
  EXPECT_TRUE(refuses("too short", [](auto& a) { a.mutable_select()->set_sizes(0, 2); }));
  EXPECT_TRUE(refuses("too long", [](auto& a) { a.mutable_select()->set_sizes(0, ~0U); }));
}

TEST(Codec, RefusesAMalformedHello) {
  const auto refuses = [](std::string_view why, void (*spoil)(pb::Hello&)) {
    return Refuses<pb::Hello>(SampleProfile(), why, spoil);
  };
  EXPECT_TRUE(refuses("incomplete", [](auto& h) { h.clear_instance(); }));
  EXPECT_TRUE(refuses("incomplete", [](auto& h) { h.clear_name(); }));
  EXPECT_TRUE(refuses("incomplete", [](auto& h) { h.clear_peer_timeout_ns(); }));
  EXPECT_TRUE(refuses("too long", [](auto& h) { h.set_name(LongName()); }));
  EXPECT_TRUE(refuses("too long", [](auto& h) { h.set_group(LongName()); }));
  EXPECT_TRUE(refuses("too long", [](auto& h) { h.mutable_address()->resize(9 * kKiB); }));
  EXPECT_TRUE(refuses("channels", [](auto& h) { h.clear_advertisements(); }));
  EXPECT_TRUE(refuses("too short", [](auto& h) { h.mutable_channels()->set_sizes(0, 2); }));
}

TEST(Codec, RefusesHellosAndTicketsOfOtherVersions) {
  pb::Hello hello;
  Encode(SampleProfile(), hello);
  for (const std::uint32_t version : {kVersion - 1, kVersion + 1}) {
    hello.set_version(version);
    EXPECT_TRUE(Raises<ConfigError>([&] { Decode(hello); }, {"'n' speaks protocol version"}));
  }
  pb::Ticket ticket;
  ASSERT_TRUE(ticket.ParseFromString(EncodeTicket({1, 2, "local://g/n"})));
  ticket.clear_version();
  EXPECT_TRUE(Raises<InvalidArgument>([&] { DecodeTicket(ticket.SerializeAsString()); },
                                      {"'local://g/n' is of protocol version 1"}));
}

TEST(Codec, TamesAPeersFailureAndDurations) {
  pb::Failure failure;
  failure.set_code(256 + static_cast<int>(ErrorCode::kTimeout));
  failure.set_text("a\nb" + std::string(kMiB, 'c'));
  const Error error = Decode(failure);
  EXPECT_EQ(error.code(), ErrorCode::kCorrupt);
  EXPECT_TRUE(std::string(error.what()).starts_with("a\\x0ab"));
  EXPECT_LT(std::string(error.what()).size(), 3 * kKiB);
  EXPECT_EQ(DecodeDuration(kMost), Duration::max());
}

TEST(Codec, RefusesWhatIsNotATicket) {
  const std::string sound = EncodeTicket({1, 2, "local://g/n"});
  for (const std::string& bytes :
       {std::string(), sound.substr(0, sound.size() - 1), EncodeTicket({0, 2, "n"}),
        EncodeTicket({1, 0, "n"}), EncodeTicket({1, 2, ""}),
        EncodeTicket({1, 2, std::string(kMiB, 'n')})}) {
    EXPECT_TRUE(Raises<InvalidArgument>([&] { DecodeTicket(bytes); }, {"not a ticket"}));
  }
}

}  // namespace
}  // namespace tensorferry::protocol
