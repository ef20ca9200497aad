#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/tensor.h"

// Protobuf would copy a `bytes` field on the way in and again on the way out. These classes
// keep the bulk field, which holds the tensors, apart from the rest of a gRPC message.
namespace tensorferry::gateway {

// Bytes that lie in several places.
struct ByteRanges {
  std::vector<std::string_view> parts;
  std::uint64_t size = 0;
};

// It takes the bytes over, with no copy.
grpc::Slice SliceOf(std::string bytes);

class RawRequest {
 public:
  // Takes over the contents of `buffer`. Throws InvalidArgument.
  RawRequest(grpc::ByteBuffer& buffer, int bulk_field);

  // Each value of the bulk field, still in gRPC's memory.
  const std::vector<ByteRanges>& bulk() const { return bulk_; }
  // The other fields. ParseRest throws InvalidArgument.
  std::uint64_t rest_size() const { return rest_.size(); }
  // An upper limit for the memory that they take once parsed. Throws InvalidArgument if a list of
  // messages is longer than any valid request's.
  std::uint64_t ParsedSize(const google::protobuf::Message& message) const;
  void ParseRest(google::protobuf::MessageLite& message) const;

 private:
  // `bulk_` points into this. Copying a ByteBuffer would move its smallest slices.
  std::unique_ptr<grpc::ByteBuffer> buffer_ = std::make_unique<grpc::ByteBuffer>();
  std::vector<ByteRanges> bulk_;
  std::string rest_;
};

// Parses only the `fields` of the message that `buffer` holds, which have lengths, and copies no
// other. Throws InvalidArgument, also if they have more than `most` bytes or the message has very
// many fields.
void Peek(const grpc::ByteBuffer& buffer, std::initializer_list<int> fields, std::uint64_t most,
          google::protobuf::MessageLite& message);

class RawResponse {
 public:
  RawResponse() = default;
  explicit RawResponse(const google::protobuf::MessageLite& fields);
  explicit RawResponse(std::string bytes) { Add(SliceOf(std::move(bytes))); }

  // Adds some of a tensor's bytes without copying them. The tensor is held until they are written.
  void Append(const Tensor& tensor, std::span<const std::byte> bytes);
  // Adds a field whose value is all of `value`.
  void AppendField(int field, RawResponse value);

  std::uint64_t size() const { return size_; }
  grpc::ByteBuffer Finish() const { return {slices_.data(), slices_.size()}; }

 private:
  void Add(grpc::Slice slice);

  std::vector<grpc::Slice> slices_;
  std::uint64_t size_ = 0;
};

}  // namespace tensorferry::gateway
