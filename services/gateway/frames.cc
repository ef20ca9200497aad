#include "gateway/frames.h"

#include <fmt/core.h>
#include <google/protobuf/io/coded_stream.h>

#include <array>

#include "protocol/limits.h"
#include "tensorferry/error.h"

namespace tensorferry::gateway {
namespace {

// The low three bits of a field's tag.
enum WireType : std::uint8_t { kVarint = 0, kEightBytes = 1, kDelimited = 2, kFourBytes = 5 };

std::uint64_t DelimitedTag(int field) {
  return static_cast<std::uint64_t>(field) << 3U | kDelimited;
}

std::string Varint(std::uint64_t number) {
  std::array<std::uint8_t, 10> bytes{};
  return {bytes.data(),
          google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(number, bytes.data())};
}

[[noreturn]] void RefuseFrame() {
  throw InvalidArgument("the request is not a valid protobuf message of this call");
}

}  // namespace

IncomingFrame::IncomingFrame(grpc::ByteBuffer& buffer, int bulk_field) {
  if (buffer.Length() > 0 && !buffer.Dump(&slices_).ok()) RefuseFrame();
  buffer.Clear();
  while (!AtEnd()) {
    const std::uint64_t tag = TakeVarint();
    if (tag == DelimitedTag(bulk_field)) {
      if (bulk_.size() == protocol::kMaxTensors)
        throw InvalidArgument(fmt::format("a request holds at most {} tensors", bulk_.size()));
      bulk_.push_back(Take(TakeVarint()));
      continue;
    }
    rest_ += Varint(tag);
    const std::uint64_t type = tag & 7U;
    std::uint64_t size = type == kEightBytes ? 8 : 4;
    if (type == kVarint || type == kDelimited) {
      size = TakeVarint();
      rest_ += Varint(size);
    } else if (type != kEightBytes && type != kFourBytes) {
      RefuseFrame();
    }
    if (type == kVarint) continue;
    for (const std::string_view part : Take(size).parts) rest_ += part;
  }
}

void IncomingFrame::ParseRest(google::protobuf::MessageLite& message) const {
  if (!message.ParseFromString(rest_)) RefuseFrame();
}

bool IncomingFrame::AtEnd() {
  for (; unread_.empty() && next_ < slices_.size(); ++next_) {
    unread_ = {reinterpret_cast<const char*>(slices_[next_].begin()), slices_[next_].size()};
  }
  return unread_.empty();
}

std::string_view IncomingFrame::TakeSome(std::uint64_t most) {
  if (AtEnd()) RefuseFrame();
  const std::string_view taken = unread_.substr(0, most);
  unread_.remove_prefix(taken.size());
  return taken;
}

std::uint64_t IncomingFrame::TakeVarint() {
  std::uint64_t number = 0;
  for (unsigned shift = 0; shift < 64; shift += 7) {
    const std::uint64_t byte = static_cast<std::uint8_t>(TakeSome(1)[0]);
    number |= (byte & 127U) << shift;
    if (byte < 128) return number;
  }
  RefuseFrame();
}

Pieces IncomingFrame::Take(std::uint64_t size) {
  Pieces pieces;
  while (pieces.size < size)
    pieces.size += pieces.parts.emplace_back(TakeSome(size - pieces.size)).size();
  return pieces;
}

OutgoingFrame::OutgoingFrame(const google::protobuf::MessageLite& fields) {
  Add(grpc::Slice(fields.SerializeAsString()));
}

void OutgoingFrame::Append(const Tensor& tensor, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  Add(grpc::Slice(
      const_cast<std::byte*>(bytes.data()), bytes.size(),
      [](void* held) { delete static_cast<Tensor*>(held); }, new Tensor(tensor)));
}

void OutgoingFrame::AppendField(int field, OutgoingFrame value) {
  Add(grpc::Slice(Varint(DelimitedTag(field)) + Varint(value.size())));
  for (grpc::Slice& slice : value.slices_) Add(std::move(slice));
}

void OutgoingFrame::Add(grpc::Slice slice) {
  size_ += slice.size();
  slices_.push_back(std::move(slice));
}

}  // namespace tensorferry::gateway
