// The bytes of protocol version 2, which other releases speak too. Changing them takes a new
// version.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <string>

#include "protocol/batch.h"
#include "protocol/codec.h"
#include "tensorferry/wire/v1/wire.pb.h"
#include "unit/protocol/samples.h"

namespace tensorferry::protocol {
namespace {

// Spaces in `expected` only set the fields apart.
void ExpectBytes(const std::string& bytes, std::string expected) {
  std::string hex;
  for (const char byte : bytes) hex += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  std::erase(expected, ' ');
  EXPECT_EQ(hex, expected);
}

void ExpectBytes(const google::protobuf::MessageLite& message, const std::string& expected) {
  ExpectBytes(message.SerializeAsString(), expected);
}

TEST(Version2, Hello) {
  pb::Frame frame;
  Encode(SampleProfile(), *frame.mutable_hello());
  frame.mutable_hello()->set_bulk(true);
  ExpectBytes(frame,
              "4243 0802 1002 190807060504030201 22016e 2a0167 320b6c6f63616c3a2f2f672f6e "
              "38ac02 4005 4801 50e807 5801 6a09 0a0163 120401000000 720a 0a026164 120402000000");
}

TEST(Version2, EpochsAndStatus) {
  pb::Frame frame;
  frame.set_epoch(1);
  frame.set_peer_epoch(2);
  pb::Status& status = *frame.mutable_status();
  status.set_sent(3);
  status.set_received(4);
  status.set_acknowledged(5);
  status.set_last_exception(6);
  status.set_freed_small_bytes(7);
  status.set_freed_medium_bytes(9);
  status.set_freed_large_bytes(10);
  status.set_freed_messages(8);
  status.set_resend(true);
  status.set_urgent(true);
  ExpectBytes(frame, "0801 1002 1a14 0803 1004 1805 2006 2807 3008 3801 4001 4809 500a");
}

TEST(Version2, FramesOutsideTheStream) {
  pb::Frame frame;
  frame.mutable_channel()->set_channel("c");
  frame.mutable_channel()->set_seq(1);
  frame.mutable_channel()->set_body("b");
  frame.mutable_channel()->set_has_bytes(true);
  ExpectBytes(frame, "2a0a 0a0163 1001 1a0162 2001");
  frame.mutable_bye()->set_last_message(1);
  frame.mutable_bye()->set_last_late_rejection(2);
  ExpectBytes(frame, "3a04 0801 1002");
  frame.mutable_hello_required();
  ExpectBytes(frame, "4a00");
}

TEST(Version2, MessageDescriptor) {
  const std::string head =
      "0a0172 12016b 1a016d "
      "2243 0a0f 0a03616263 12080100000002000000 1208 04100100 11040200 1a020200 "
      "2210 0100000000000000 0200000000000000 2a10 0000000000000000 0400000000000000 2805 ";
  const std::string tail = "320163 3a056279746573 4006 4807 5003 590900000000000000 6802";
  pb::Frame frame;
  frame.mutable_entry()->set_seq(1);
  Encode(SampleMessage(), *frame.mutable_entry()->mutable_message());
  ExpectBytes(frame, "226f 0801 126b " + head + tail);
}

TEST(Version2, EntriesAboutOffers) {
  pb::Entry entry;
  entry.mutable_provisional_offer()->set_request_id("r");
  entry.mutable_provisional_offer()->set_size(2);
  entry.mutable_provisional_offer()->set_channel("c");
  entry.mutable_provisional_offer()->set_offer("o");
  ExpectBytes(entry, "420b 0a0172 1002 1a0163 22016f");
  entry.set_retract(1);
  ExpectBytes(entry, "4801");
  entry.set_revoke_through(1);
  ExpectBytes(entry, "5001");
  entry.set_confirm_request(1);
  ExpectBytes(entry, "5801");
  entry.set_confirm(1);
  ExpectBytes(entry, "6001");
  entry.mutable_overtaken()->add_seqs(1);
  ExpectBytes(entry, "6a0a 0a08 0100000000000000");
  entry.set_delivered(1);
  ExpectBytes(entry, "7001");
}

TEST(Version2, TemplatesAndBatches) {
  pb::MessageDescriptor descriptor;
  descriptor.set_template_number(1);
  ExpectBytes(descriptor, "7001");
  const Batch batch{.first_seq = 2, .messages = {{1, 0x0900000008, "r", "kk", "", "oooo"}}};
  pb::Frame frame;
  Encode(batch, frame);
  ExpectBytes(frame,
              "1a00 5220 0802 121c 01000000 01000000 02000000 00000000 04000000 08000000 09000000");
  std::string text(batch.text_bytes(), ' ');
  batch.WriteText(text.data());
  EXPECT_EQ(text, "rkkoooo");
}

TEST(Version2, BodiesOfTheBuiltInChannels) {
  pb::ChunkRange range;
  range.set_offset(2);
  range.set_size(3);
  ExpectBytes(range, "0802 1003");
  pb::Loan loan;
  loan.set_id(1);
  loan.set_segment(2);
  loan.set_offset(3);
  loan.set_exclusive(true);
  ExpectBytes(loan, "0801 1002 1803 2001");
  loan.Clear();
  loan.add_runs(1);
  ExpectBytes(loan, "2a08 0100000000000000");
}

TEST(Version2, OtherEntries) {
  pb::Entry entry;
  entry.mutable_withdrawn()->set_request_id("r");
  entry.mutable_withdrawn()->set_key("k");
  entry.mutable_withdrawn()->set_cost(1);
  entry.mutable_withdrawn()->set_call(2);
  Encode(Expired("e"), *entry.mutable_withdrawn()->mutable_failure());
  entry.mutable_withdrawn()->set_many(true);
  ExpectBytes(entry, "1a13 0a0172 12016b 1801 2002 2a05 0806 120165 3001");
  entry.mutable_rejection()->set_seq(1);
  Encode(Expired("e"), *entry.mutable_rejection()->mutable_failure());
  entry.mutable_rejection()->set_was_delivered(true);
  ExpectBytes(entry, "220b 0801 1205 0806 120165 1801");
  entry.mutable_cancel()->set_request_id("r");
  ExpectBytes(entry, "2a03 0a0172");
  Encode(SampleRequest(), *entry.mutable_ticket_request());
  ExpectBytes(entry,
              "3228 0803 1001 1804 22016b 2800 3209 0a0161 120401000000 "
              "3a10 0100000000000000 0000000000000080");
  entry.mutable_ticket_reply()->set_call(1);
  Encode(Cancelled("c"), *entry.mutable_ticket_reply()->mutable_failure());
  ExpectBytes(entry, "3a09 0801 1205 0807 120163");
}

TEST(Version2, HandoffPackets) {
  pb::Handoff packet;
  packet.set_lender_instance(1);
  ExpectBytes(packet, "090100000000000000");
  packet.mutable_segment()->set_id(2);
  packet.mutable_segment()->set_spill(true);
  ExpectBytes(packet, "1204 0802 1001");
  packet.set_retire_segment(2);
  ExpectBytes(packet, "1802");
  packet.set_recall_through_loan(3);
  ExpectBytes(packet, "2003");
  packet.set_segment_taken(2);
  ExpectBytes(packet, "2802");
  packet.mutable_release()->set_first(2);
  packet.mutable_release()->set_last(3);
  packet.mutable_release()->set_skipped(true);
  ExpectBytes(packet, "3206 0802 1003 1801");
}

TEST(Version2, Ticket) {
  ExpectBytes(EncodeTicket({0x0102030405060708, 300, "local://g/n"}),
              "090807060504030201 10ac02 1a0b6c6f63616c3a2f2f672f6e 2002");
}

}  // namespace
}  // namespace tensorferry::protocol
