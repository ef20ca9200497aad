// Short, sound conversations, which between them use every kind of frame.

#include <array>

#include "fuzz/targets/wire.h"
#include "protocol/codec.h"
#include "protocol/limits.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::fuzz {
namespace {

using protocol::Ask;
using protocol::kChunkBytes;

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

std::string Post(std::int64_t size, std::optional<protocol::Loan> loan = {},
                 std::uint64_t call = 0) {
  auto contents = std::make_shared<protocol::MessageHeader>(
      protocol::MessageHeader{"r", "k", "meta", protocol::Layout(2), 42});
  contents->layout.Add("none", kFloat32, std::array<std::int64_t, 2>{0, 7});
  contents->layout.Add("t", kUInt8, std::array{size});
  std::vector<std::byte> bytes(protocol::kMaxEmbeddedBytes);
  const protocol::Post post{{contents, {.data = bytes.data()}}, loan, Duration(20'000'000), call};
  return Entry([&](pb::Entry& entry) { protocol::Encode(post, *entry.mutable_post()); });
}

std::string Chunk(std::uint64_t seq, std::uint64_t offset, std::uint64_t size) {
  return Frame([&](pb::Frame& frame) {
    frame.mutable_chunk()->set_seq(seq);
    frame.mutable_chunk()->set_offset(offset);
    frame.mutable_status()->set_sent(size);
  });
}

std::string Call(const Ask& ask) {
  return Entry([&](pb::Entry& entry) { protocol::Encode(ask, *entry.mutable_ask()); });
}

}  // namespace

std::vector<std::string> WireSeeds() {
  const protocol::Profile peer{.peer = {"peer", "group", "local://group/peer", 2},
                               .inbox_max = kGiB,
                               .paths = protocol::PathSet(7),
                               .peer_timeout = std::chrono::seconds(1)};
  const std::string hello =
      Frame([&](pb::Frame& frame) { protocol::Encode(peer, *frame.mutable_hello()); }) +
      Frame([](pb::Frame&) {});
  const std::string pull = Frame([](pb::Frame& frame) {
    frame.mutable_pull()->set_seq(1);
    frame.mutable_pull()->set_offset(8);
    frame.mutable_pull()->set_size(20000);
  });
  const std::string status = Frame([](pb::Frame& frame) {
    frame.mutable_status()->set_received(1);
    frame.mutable_status()->set_settled(1);
    frame.mutable_status()->set_freed_bytes(256);
    frame.mutable_status()->set_freed_messages(1);
    frame.mutable_status()->set_resend(true);
    frame.mutable_status()->set_urgent(true);
  });
  const std::string verdict = Entry([](pb::Entry& entry) {
    entry.mutable_verdict()->set_seq(2);
    protocol::Encode(Exhausted("full"), *entry.mutable_verdict()->mutable_failure());
  });
  const std::string withdrawn = Entry([](pb::Entry& entry) {
    entry.mutable_withdrawn()->set_request_id("r");
    entry.mutable_withdrawn()->set_cost(8);
  });
  const std::string cancel =
      Entry([](pb::Entry& entry) { entry.mutable_cancel()->set_request_id("r"); });
  const std::string answer = Entry([](pb::Entry& entry) { entry.mutable_answer()->set_call(2); });
  const std::string bye = Frame([](pb::Frame& frame) { frame.mutable_bye(); });
  const std::string new_epoch =
      Frame([](pb::Frame& frame) { frame.set_epoch(2); }, WireStep::kFrame);
  const std::string take = Do(WireStep::kTake);
  const std::string wait = Do(WireStep::kWait, 3);

  return {
      hello + Post(8) + Post(0) + take + wait + take + withdrawn + cancel + bye,
      hello + Post(20000, {{1, 1, 256, true}}) + Post(20000, {{2, 0}}) + Chunk(2, 0, 20000) + take,
      hello + Post(kChunkBytes + 1) + Chunk(1, 0, kChunkBytes) + wait + Chunk(1, kChunkBytes, 1),
      hello + Post(kChunkBytes) + Do(WireStep::kCancel) + wait + new_epoch + take,
      hello + Do(WireStep::kSend, 20) + Do(WireStep::kSend) + pull + verdict + status +
          Do(WireStep::kClose) + bye,
      hello + Call({.call = 1, .key = "k", .select = {{"t", 1, 2}, {"packed", 2}}}) +
          Do(WireStep::kPut, 2) + Call({Ask::Verb::kRenew, 2, 1, "", Duration(5)}) + status +
          Call({Ask::Verb::kDrop, 3, 1}) + Call({Ask::Verb::kForget, 1}),
      hello + Do(WireStep::kGet) + Post(8, {}, 1) + take + Do(WireStep::kGet) + answer + take,
  };
}

}  // namespace tensorferry::fuzz
