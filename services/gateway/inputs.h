#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "endpoint/tensors/held_tensors.h"
#include "gateway/admission.h"
#include "protocol/layout.h"
#include "tensorferry/endpoint.h"

namespace tensorferry::gateway {

// One message of a request, written once into the memory from which its stages read it. Invalid
// tensors throw InvalidArgument.
class Inputs {
 public:
  // Checks the tensors against the signature, and charges them.
  Inputs(protocol::Layout layout, const pipeline::Signature& signature,
         Admission::RequestReservation& reservation);

  // 0 for tensors that fit in a descriptor.
  std::uint64_t arena_bytes() const;
  // What Finish has to read.
  std::uint64_t bytes_to_check() const;
  // Finds the tensors room, and may wait for it. That keeps `lease` until it is free again.
  void Allocate(Endpoint& endpoint, std::shared_ptr<void> lease);

  // The next bytes of the tensors, which follow one another with no padding.
  void Append(std::string_view bytes);
  bool is_whole() const { return total_ == layout_.nbytes(); }
  // Call this once every byte has been appended.
  internal::HeldTensors Finish(const Endpoint& endpoint);

 private:
  void Check(const protocol::Layout::Item& item, std::span<const std::int64_t> shape) const;

  protocol::Layout layout_;
  const pipeline::Signature& signature_;
  std::optional<Buffer> buffer_;
  std::vector<char> small_;  // Used instead of `buffer_` for tensors that fit in a descriptor.
  char* data_ = nullptr;
  protocol::Cursor cursor_;
  std::uint64_t total_ = 0;
};

// A tensor's shape as clients see it. For strings it is the shape of the array of strings. These
// are checked, and `bytes` is moved past their header.
std::vector<std::int64_t> OuterShape(std::string_view name, DType dtype,
                                     std::span<const std::int64_t> shape, std::string_view& bytes);

}  // namespace tensorferry::gateway
