#include "gateway/rpc/raw_message.h"

#include <fmt/core.h>
#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <algorithm>
#include <array>
#include <utility>

#include "protocol/limits.h"
#include "tensorferry/error.h"

namespace tensorferry::gateway {
namespace {

using google::protobuf::io::CodedInputStream;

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

[[noreturn]] void RefuseMessage() {
  throw InvalidArgument("the request is not a valid protobuf message of this call");
}

std::uint64_t ReadVarint(CodedInputStream& input) {
  std::uint64_t number = 0;
  if (!input.ReadVarint64(&number)) RefuseMessage();
  return number;
}

struct FieldHead {
  std::uint64_t tag = 0;
  std::uint64_t size = 0;  // The bytes that follow. A varint has been read, and has none.
};

FieldHead ReadHead(CodedInputStream& input) {
  const std::uint64_t tag = ReadVarint(input);
  const std::uint64_t type = tag & 7U;
  if (type == kEightBytes || type == kFourBytes) return {tag, type == kEightBytes ? 8U : 4U};
  if (type != kVarint && type != kDelimited) RefuseMessage();
  const std::uint64_t number = ReadVarint(input);
  return {tag, type == kVarint ? 0 : number};
}

ByteRanges ReadInPlace(CodedInputStream& input, std::uint64_t size) {
  ByteRanges ranges;
  while (ranges.size < size) {
    const void* data = nullptr;
    int available = 0;
    if (!input.GetDirectBufferPointer(&data, &available)) RefuseMessage();
    const std::uint64_t count = std::min<std::uint64_t>(available, size - ranges.size);
    ranges.parts.emplace_back(static_cast<const char*>(data), count);
    ranges.size += count;
    input.Skip(static_cast<int>(count));
  }
  return ranges;
}

// What protobuf allocates for a value besides its bytes, with the list's room to grow.
constexpr std::uint64_t kValueOverhead = 80;
constexpr std::uint64_t kMessageOverhead = 400;
// One byte of a packed list can become a 64-bit number, in a list that has doubled.
constexpr std::uint64_t kPackedGrowth = 16;

// None of the gateway's messages holds its own type, so the depth is small.
// NOLINTNEXTLINE(misc-no-recursion)
std::uint64_t EstimateParsed(CodedInputStream& input, const google::protobuf::Descriptor& type) {
  using google::protobuf::FieldDescriptor;
  std::uint64_t total = 0;
  std::uint64_t messages = 0;
  while (input.BytesUntilLimit() > 0) {
    const auto [tag, size] = ReadHead(input);
    total += kValueOverhead;
    if (std::cmp_greater(size, input.BytesUntilLimit())) RefuseMessage();
    const FieldDescriptor* const field = type.FindFieldByNumber(static_cast<int>(tag >> 3U));
    if ((tag & 7U) != kDelimited || field == nullptr || field->message_type() == nullptr) {
      const bool is_varints = field != nullptr && field->is_packable() &&
                              field->type() != FieldDescriptor::TYPE_FLOAT &&
                              field->type() != FieldDescriptor::TYPE_DOUBLE;
      total += size * (is_varints ? kPackedGrowth : 2);
      input.Skip(static_cast<int>(size));
      continue;
    }
    if (++messages > 3 * protocol::kMaxTensors) {
      throw InvalidArgument(fmt::format("the request has too many {}: the most is {}",
                                        field->name(), protocol::kMaxTensors));
    }
    const auto outer = input.PushLimit(static_cast<int>(size));
    total += kMessageOverhead + EstimateParsed(input, *field->message_type());
    input.PopLimit(outer);
  }
  return total;
}

}  // namespace

grpc::Slice SliceOf(std::string bytes) {
  auto* const held = new std::string(std::move(bytes));
  return {held->data(), held->size(), [](void* text) { delete static_cast<std::string*>(text); },
          held};
}

RawRequest::RawRequest(grpc::ByteBuffer& buffer, int bulk_field) {
  buffer_->Swap(&buffer);
  const std::size_t length = buffer_->Length();
  grpc::ProtoBufferReader reader(buffer_.get());
  CodedInputStream input(&reader);
  while (std::cmp_less(input.CurrentPosition(), length)) {
    const std::uint64_t tag = ReadVarint(input);
    if (tag == DelimitedTag(bulk_field)) {
      if (bulk_.size() == protocol::kMaxTensors)
        throw InvalidArgument(fmt::format("a request holds at most {} tensors", bulk_.size()));
      bulk_.push_back(ReadInPlace(input, ReadVarint(input)));
      continue;
    }
    rest_ += Varint(tag);
    const std::uint64_t type = tag & 7U;
    std::uint64_t size = type == kEightBytes ? 8 : 4;
    if (type == kVarint || type == kDelimited) {
      size = ReadVarint(input);
      rest_ += Varint(size);
    } else if (type != kEightBytes && type != kFourBytes) {
      RefuseMessage();
    }
    if (type == kVarint) continue;
    for (const std::string_view part : ReadInPlace(input, size).parts) rest_ += part;
  }
}

std::uint64_t RawRequest::ParsedSize(const google::protobuf::Message& message) const {
  const auto size = static_cast<int>(rest_.size());
  CodedInputStream input(reinterpret_cast<const std::uint8_t*>(rest_.data()), size);
  input.PushLimit(size);
  return EstimateParsed(input, *message.GetDescriptor());
}

void RawRequest::ParseRest(google::protobuf::MessageLite& message) const {
  if (!message.ParseFromString(rest_)) RefuseMessage();
}

void Peek(const grpc::ByteBuffer& buffer, std::initializer_list<int> fields, std::uint64_t most,
          google::protobuf::MessageLite& message) {
  grpc::ByteBuffer same_bytes(buffer);
  grpc::ProtoBufferReader reader(&same_bytes);
  CodedInputStream input(&reader);
  std::string wanted;
  for (std::uint64_t count = 0; std::cmp_less(input.CurrentPosition(), buffer.Length()); ++count) {
    const FieldHead head = ReadHead(input);
    const bool is_wanted = std::ranges::count(fields, head.tag, DelimitedTag) > 0;
    if (count > 4 * protocol::kMaxTensors ||
        (is_wanted && (head.size > most || wanted.size() + head.size > most)))
      throw InvalidArgument(
          "the request has too many fields, or its id or parameters are too large");
    if (is_wanted) wanted += Varint(head.tag) + Varint(head.size);
    for (const std::string_view part : ReadInPlace(input, head.size).parts)
      wanted += is_wanted ? part : "";
  }
  if (!message.ParseFromString(wanted)) RefuseMessage();
}

RawResponse::RawResponse(const google::protobuf::MessageLite& fields) {
  Add(grpc::Slice(fields.SerializeAsString()));
}

void RawResponse::Append(const Tensor& tensor, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  // A few bytes are cheaper to copy than to hold.
  if (bytes.size() <= 256) return Add(grpc::Slice(bytes.data(), bytes.size()));
  Add(grpc::Slice(
      const_cast<std::byte*>(bytes.data()), bytes.size(),
      [](void* held) { delete static_cast<Tensor*>(held); }, new Tensor(tensor)));
}

void RawResponse::AppendField(int field, RawResponse value) {
  Add(grpc::Slice(Varint(DelimitedTag(field)) + Varint(value.size())));
  for (grpc::Slice& slice : value.slices_) Add(std::move(slice));
}

void RawResponse::Add(grpc::Slice slice) {
  size_ += slice.size();
  slices_.push_back(std::move(slice));
}

}  // namespace tensorferry::gateway
