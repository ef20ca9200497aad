#include "transport/ring/batch_record.h"

#include <array>
#include <cstdint>
#include <cstring>

namespace tensorferry::transport {
namespace {

struct BatchHeader {
  std::uint16_t zero;
  std::uint8_t resend;
  std::uint8_t urgent;
  std::uint32_t row_bytes;
  std::uint64_t epoch;
  std::uint64_t peer_epoch;
  std::uint64_t first_seq;
  std::uint64_t sent;
  std::uint64_t received;
  std::uint64_t acknowledged;
  std::uint64_t last_exception;
  std::array<std::uint64_t, 3> freed_bytes;
  std::uint64_t freed_messages;
};

}  // namespace

void AppendBatchRecord(const protocol::Batch& batch, std::string& bytes) {
  const protocol::Status& status = batch.head.status;
  const BatchHeader header{.zero = 0,
                           .resend = static_cast<std::uint8_t>(status.resend),
                           .urgent = static_cast<std::uint8_t>(status.urgent),
                           .row_bytes = static_cast<std::uint32_t>(batch.row_bytes()),
                           .epoch = batch.head.epoch,
                           .peer_epoch = batch.head.peer_epoch,
                           .first_seq = batch.first_seq,
                           .sent = status.sent,
                           .received = status.received,
                           .acknowledged = status.acknowledged,
                           .last_exception = status.last_exception,
                           .freed_bytes = status.freed.by_class,
                           .freed_messages = status.freed.messages};
  const auto size =
      static_cast<std::uint32_t>(sizeof header + header.row_bytes + batch.text_bytes());
  bytes.resize(bytes.size() + sizeof size + size);  // Once, so that a failure leaves no half.
  char* const record = bytes.data() + bytes.size() - size;
  std::memcpy(record - sizeof size, &size, sizeof size);
  std::memcpy(record, &header, sizeof header);
  batch.WriteRows(record + sizeof header);
  batch.WriteText(record + sizeof header + header.row_bytes);
}

bool ReadBatchRecord(std::string_view record, protocol::Batch& batch) {
  BatchHeader header{};
  if (record.size() < sizeof header) return false;
  std::memcpy(&header, record.data(), sizeof header);
  record.remove_prefix(sizeof header);
  if (header.epoch == 0 || header.row_bytes > record.size()) return false;
  batch.head = {header.epoch,
                header.peer_epoch,
                {.sent = header.sent,
                 .received = header.received,
                 .acknowledged = header.acknowledged,
                 .last_exception = header.last_exception,
                 .freed = {header.freed_bytes, header.freed_messages},
                 .resend = header.resend != 0,
                 .urgent = header.urgent != 0}};
  batch.first_seq = header.first_seq;
  return batch.Read(std::as_bytes(std::span(record.data(), header.row_bytes)),
                    record.substr(header.row_bytes));
}

}  // namespace tensorferry::transport
