#include "protocol/batch.h"

#include <cstring>

#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {
namespace {

struct BatchRow {
  std::uint32_t template_number;
  std::uint32_t request_id_size;
  std::uint32_t key_size;
  std::uint32_t meta_size;
  std::uint32_t offer_size;
  std::uint32_t checksum_low;
  std::uint32_t checksum_high;
};
static_assert(sizeof(BatchRow) == Batch::kRowWords * sizeof(std::uint32_t));

std::uint32_t Word(std::uint64_t value) { return static_cast<std::uint32_t>(value); }

}  // namespace

std::size_t Batch::text_bytes() const {
  std::size_t bytes = 0;
  for (const BatchedMessage& message : messages) bytes += message.text_bytes();
  return bytes;
}

void Batch::WriteRows(void* out) const {
  auto* next = static_cast<std::byte*>(out);
  for (const BatchedMessage& message : messages) {
    const BatchRow row{message.template_number,      Word(message.request_id.size()),
                       Word(message.key.size()),     Word(message.meta.size()),
                       Word(message.offer.size()),   Word(message.checksum),
                       Word(message.checksum >> 32U)};
    std::memcpy(next, &row, sizeof row);
    next += sizeof row;
  }
}

void Batch::WriteText(void* out) const {
  auto* next = static_cast<char*>(out);
  const auto write = [&](std::string_view text) { next += text.copy(next, text.size()); };
  for (const BatchedMessage& message : messages) {
    write(message.request_id);
    write(message.key);
    write(message.meta);
    write(message.offer);
  }
}

bool Batch::Read(std::span<const std::byte> rows, std::string_view text) {
  messages.clear();
  if (rows.size() % sizeof(BatchRow) != 0 || rows.size() > kMaxMessages * sizeof(BatchRow))
    return false;
  const auto cut = [&](std::size_t size) {
    const std::string_view taken(text.data(), size);
    text.remove_prefix(size);
    return taken;
  };
  for (; !rows.empty(); rows = rows.subspan(sizeof(BatchRow))) {
    BatchRow row{};
    std::memcpy(&row, rows.data(), sizeof row);
    const std::uint64_t size =
        std::uint64_t{row.request_id_size} + row.key_size + row.meta_size + row.offer_size;
    if (size > text.size() || row.meta_size > kMaxMetaBytes) return false;
    messages.push_back(
        {row.template_number, std::uint64_t{row.checksum_high} << 32U | row.checksum_low,
         cut(row.request_id_size), cut(row.key_size), cut(row.meta_size), cut(row.offer_size)});
  }
  return text.empty();
}

void Encode(const FrameHead& head, pb::Frame& out) {
  out.set_epoch(head.epoch);
  out.set_peer_epoch(head.peer_epoch);
  const Status& status = head.status;
  pb::Status& to = *out.mutable_status();
  to.set_sent(status.sent);
  to.set_received(status.received);
  to.set_acknowledged(status.acknowledged);
  to.set_last_exception(status.last_exception);
  to.set_freed_small_bytes(status.freed.by_class[Credit::kSmall]);
  to.set_freed_medium_bytes(status.freed.by_class[Credit::kMedium]);
  to.set_freed_large_bytes(status.freed.by_class[Credit::kLarge]);
  to.set_freed_messages(status.freed.messages);
  to.set_resend(status.resend);
  to.set_urgent(status.urgent);
}

FrameHead DecodeHead(const pb::Frame& frame) {
  const pb::Status& status = frame.status();
  return {frame.epoch(),
          frame.peer_epoch(),
          {.sent = status.sent(),
           .received = status.received(),
           .acknowledged = status.acknowledged(),
           .last_exception = status.last_exception(),
           .freed = {{status.freed_small_bytes(), status.freed_medium_bytes(),
                      status.freed_large_bytes()},
                     status.freed_messages()},
           .resend = status.resend(),
           .urgent = status.urgent()}};
}

void Encode(const Batch& batch, pb::Frame& out) {
  Encode(batch.head, out);
  pb::Batch& to = *out.mutable_batch();
  to.set_first_seq(batch.first_seq);
  to.mutable_rows()->Resize(static_cast<int>(batch.messages.size() * Batch::kRowWords), 0);
  batch.WriteRows(to.mutable_rows()->mutable_data());
}

bool Decode(const pb::Frame& frame, std::string_view text, Batch& out) {
  const pb::Batch& batch = frame.batch();
  out.head = DecodeHead(frame);
  out.first_seq = batch.first_seq();
  return frame.body_case() == pb::Frame::BODY_NOT_SET &&
         out.Read(std::as_bytes(std::span(batch.rows().data(), batch.rows_size())), text);
}

}  // namespace tensorferry::protocol
