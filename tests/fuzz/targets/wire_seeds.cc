// Short, sound conversations, which between them use every kind of frame.

#include <array>

#include "fuzz/targets/wire.h"
#include "protocol/batch.h"
#include "protocol/codec.h"
#include "protocol/limits.h"
#include "support/text_offer.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::fuzz {
namespace {

using protocol::kChunkBytes;
using protocol::TicketRequest;

std::string Record(WireStep step, const std::string& bytes) {
  return std::string{static_cast<char>(step), static_cast<char>(bytes.size()),
                     static_cast<char>(bytes.size() >> 8U)} +
         bytes;
}

std::string Do(WireStep step, std::size_t argument = 0) {
  return Record(step, std::string(argument, '.'));
}

template <typename Fill>
std::string Frame(const Fill& fill, WireStep step = WireStep::kFrameInTurn) {
  pb::Frame frame;
  fill(frame);
  return Record(step, frame.SerializeAsString());
}

template <typename Fill>
std::string Entry(const Fill& fill) {
  return Frame([&](pb::Frame& frame) { fill(*frame.mutable_entry()); });
}

// A message of `size` bytes, which the channel's `offer` describes.
std::string Described(std::int64_t size, const std::string& channel, const std::string& offer,
                      std::uint64_t call = 0, std::uint64_t commits = 0) {
  auto header = std::make_shared<protocol::MessageHeader>(
      protocol::MessageHeader{"r", "k", "meta", protocol::Layout(2), 42});
  header->layout.Add("none", kFloat32, std::array<std::int64_t, 2>{0, 7});
  header->layout.Add("t", kUInt8, std::array{size});
  const protocol::OutboundMessage message{
      .header = header,
      .offer = std::make_shared<testing::TextOffer>(channel, offer),
      .ttl = Duration(20'000'000),
      .call = call,
      .commits = commits};
  return Entry([&](pb::Entry& entry) {
    protocol::Encode(message, *entry.mutable_message());
    entry.mutable_message()->set_template_number(1);
  });
}

std::string Embedded(std::int64_t size, std::uint64_t call = 0) {
  return Described(size, "embedded", std::string(size, '.'), call);
}

// A pull, or with `has_bytes` the chunk that answers one.
std::string Range(std::uint64_t seq, std::uint64_t offset, std::uint64_t size, bool has_bytes) {
  pb::ChunkRange range;
  range.set_offset(offset);
  range.set_size(size);
  return Frame([&](pb::Frame& frame) {
    frame.mutable_channel()->set_channel("chunked");
    frame.mutable_channel()->set_seq(seq);
    frame.mutable_channel()->set_body(range.SerializeAsString());
    frame.mutable_channel()->set_has_bytes(has_bytes);
    if (has_bytes) frame.mutable_status()->set_sent(size);
  });
}

std::string Chunk(std::uint64_t seq, std::uint64_t offset, std::uint64_t size) {
  return Range(seq, offset, size, true);
}

std::string Call(const TicketRequest& request) {
  return Entry(
      [&](pb::Entry& entry) { protocol::Encode(request, *entry.mutable_ticket_request()); });
}

}  // namespace

std::vector<std::string> WireSeeds() {
  const protocol::Profile peer{.peer = {"peer", "group", "local://group/peer", 2},
                               .inbox_max = kGiB,
                               .paths = protocol::PathSet(7),
                               .peer_timeout = std::chrono::seconds(1),
                               .channels = {{"embedded", ""}, {"scripted", ""}, {"chunked", ""}}};
  const std::string hello =
      Frame([&](pb::Frame& frame) { protocol::Encode(peer, *frame.mutable_hello()); }) +
      Frame([](pb::Frame&) {});
  const std::string pull = Range(1, 8, 20000, false);
  const std::string provisional = Entry([](pb::Entry& entry) {
    entry.mutable_provisional_offer()->set_size(20000);
    entry.mutable_provisional_offer()->set_channel("scripted");
    entry.mutable_provisional_offer()->set_offer("r");
  });
  const std::string confirm = Entry([](pb::Entry& entry) { entry.set_confirm(1); });
  const std::string confirm_request = Entry([](pb::Entry& entry) { entry.set_confirm_request(1); });
  const std::string retract = Entry([](pb::Entry& entry) { entry.set_retract(4); });
  const std::string revoke = Entry([](pb::Entry& entry) { entry.set_revoke_through(9); });
  const std::string status = Frame([](pb::Frame& frame) {
    frame.mutable_status()->set_received(1);
    frame.mutable_status()->set_acknowledged(1);
    frame.mutable_status()->set_freed_small_bytes(256);
    frame.mutable_status()->set_freed_messages(1);
    frame.mutable_status()->set_resend(true);
    frame.mutable_status()->set_urgent(true);
  });
  const std::string rejection = Entry([](pb::Entry& entry) {
    entry.mutable_rejection()->set_seq(2);
    protocol::Encode(Exhausted("full"), *entry.mutable_rejection()->mutable_failure());
  });
  const std::string withdrawn = Entry([](pb::Entry& entry) {
    entry.mutable_withdrawn()->set_request_id("r");
    entry.mutable_withdrawn()->set_cost(8);
  });
  const std::string cancel =
      Entry([](pb::Entry& entry) { entry.mutable_cancel()->set_request_id("r"); });
  const std::string answer =
      Entry([](pb::Entry& entry) { entry.mutable_ticket_reply()->set_call(2); });
  const std::string bye = Frame([](pb::Frame& frame) { frame.mutable_bye(); });
  const std::string new_epoch =
      Frame([](pb::Frame& frame) { frame.set_epoch(2); }, WireStep::kFrame);
  const std::string batch = Frame([](pb::Frame& frame) {
    const protocol::BatchedMessage message{1, 42, "r", "k", "", "8 bytes."};
    const protocol::Batch two{
        {.status = {.sent = 2 * message.text_bytes()}}, 0, {message, message}};
    protocol::Encode(two, frame);
  });
  const std::string take = Do(WireStep::kTake);
  const std::string wait = Do(WireStep::kWait, 3);

  return {
      hello + provisional + confirm + Described(20000, "scripted", "r", 0, 1) + take + provisional +
          retract + Described(20000, "scripted", "x") + revoke + take,
      hello + Embedded(8) + batch + take + wait + batch + cancel + batch + take,
      hello + Embedded(8) + Embedded(0) + take + wait + take + withdrawn + cancel + bye,
      hello + Described(20000, "scripted", "s") + Described(20000, "scripted", "u") +
          Chunk(2, 0, 20000) + take,
      hello + Described(kChunkBytes + 1, "chunked", "") + Chunk(1, 0, kChunkBytes) + wait +
          Chunk(1, kChunkBytes, 1),
      hello + Described(kChunkBytes, "chunked", "") + Do(WireStep::kCancel) + wait + new_epoch +
          take,
      hello + Do(WireStep::kSend, 20) + Do(WireStep::kSend) + pull + confirm_request + rejection +
          status + Do(WireStep::kClose) + bye,
      hello + Call({.call = 1, .key = "k", .select = {{"t", 1, 2}, {"packed", 2}}}) +
          Do(WireStep::kPut, 2) + Call({TicketRequest::Verb::kRenew, 2, 1, "", Duration(5)}) +
          status + Call({TicketRequest::Verb::kDrop, 3, 1}) +
          Call({TicketRequest::Verb::kForget, 1}),
      hello + Do(WireStep::kGet) + Embedded(8, 1) + take + Do(WireStep::kGet) + answer + take,
  };
}

}  // namespace tensorferry::fuzz
