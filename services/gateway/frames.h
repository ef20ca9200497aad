#pragma once

#include <google/protobuf/message_lite.h>
#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/tensor.h"

// Protobuf would copy a `bytes` field on the way in and again on the way out. These keep the one
// field that holds tensors apart from the rest of a message.
namespace tensorferry::gateway {

// Bytes that lie in several places.
struct Pieces {
  std::vector<std::string_view> parts;
  std::uint64_t size = 0;
};

class IncomingFrame {
 public:
  // Throws InvalidArgument.
  IncomingFrame(grpc::ByteBuffer& buffer, int bulk_field);

  // Each value of that field, where gRPC put it.
  const std::vector<Pieces>& bulk() const { return bulk_; }
  // The other fields. ParseRest throws InvalidArgument.
  std::uint64_t rest_size() const { return rest_.size(); }
  void ParseRest(google::protobuf::MessageLite& message) const;

 private:
  bool AtEnd();
  std::string_view TakeSome(std::uint64_t most);
  std::uint64_t TakeVarint();
  Pieces Take(std::uint64_t size);

  std::vector<grpc::Slice> slices_;
  std::size_t next_ = 0;
  std::string_view unread_;
  std::vector<Pieces> bulk_;
  std::string rest_;
};

class OutgoingFrame {
 public:
  OutgoingFrame() = default;
  explicit OutgoingFrame(const google::protobuf::MessageLite& fields);

  // These bytes of the tensor, which gRPC holds until it has written them.
  void Append(const Tensor& tensor, std::span<const std::byte> bytes);
  // Adds a field whose value is all of `value`.
  void AppendField(int field, OutgoingFrame value);

  std::uint64_t size() const { return size_; }
  grpc::ByteBuffer Finish() const { return {slices_.data(), slices_.size()}; }

 private:
  void Add(grpc::Slice slice);

  std::vector<grpc::Slice> slices_;
  std::uint64_t size_ = 0;
};

}  // namespace tensorferry::gateway
