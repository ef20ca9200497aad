#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "protocol/session/credit.h"
#include "protocol/wire_fwd.h"

// Frames as plain values, for the messages that are too frequent to build a descriptor for each.
// wire.proto explains the fields.
namespace tensorferry::protocol {

struct Status {
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
  std::uint64_t acknowledged = 0;
  std::uint64_t last_exception = 0;
  Credit::Amount freed;
  bool resend = false;
  bool urgent = false;
};

// What every frame of a session begins with.
struct FrameHead {
  std::uint64_t epoch = 0;
  std::uint64_t peer_epoch = 0;
  Status status;
};

// A message that follows a template. It owns nothing.
struct BatchedMessage {
  std::uint32_t template_number = 0;
  std::uint64_t checksum = 0;  // If its template has one.
  std::string_view request_id;
  std::string_view key;
  std::string_view meta;
  std::string_view offer;

  std::size_t text_bytes() const {
    return request_id.size() + key.size() + meta.size() + offer.size();
  }
};

// Consecutive entries in one frame. On the wire they are a table of numbers, and one text.
struct Batch {
  static constexpr std::size_t kMaxMessages = 256;
  static constexpr std::size_t kMaxMetaBytes = 16384;  // Of each message.
  static constexpr std::size_t kFullAtBytes = 65536;   // Of text. No message is added past this.
  static constexpr std::size_t kRowWords = 7;

  std::size_t row_bytes() const { return messages.size() * kRowWords * sizeof(std::uint32_t); }
  std::size_t text_bytes() const;
  // Each needs that many bytes, with any alignment.
  void WriteRows(void* out) const;
  void WriteText(void* out) const;
  // Sets `messages`, which then point into `text`. False if the two do not fit together.
  bool Read(std::span<const std::byte> rows, std::string_view text);

  FrameHead head;
  std::uint64_t first_seq = 0;
  std::vector<BatchedMessage> messages;
};

void Encode(const FrameHead& head, pb::Frame& out);
FrameHead DecodeHead(const pb::Frame& frame);

// All but the text, which is the frame's second part.
void Encode(const Batch& batch, pb::Frame& out);
// False if it is malformed.
bool Decode(const pb::Frame& frame, std::string_view text, Batch& out);

}  // namespace tensorferry::protocol
