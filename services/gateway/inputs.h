#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gateway/admission.h"
#include "protocol/layout.h"
#include "tensorferry/endpoint.h"

namespace tensorferry::gateway {

// A request's tensors, written once into the memory from which the first stage reads them. What is
// wrong with them throws InvalidArgument.
class Inputs {
 public:
  // Checks the tensors against the signature, charges them, and finds them room.
  Inputs(protocol::Layout layout, const pipeline::Signature& signature, Admission::Pass& pass,
         Endpoint& endpoint);

  // The next bytes of the tensors, which follow one another with no padding.
  void Append(std::string_view bytes);
  // Once all have come.
  std::vector<TensorRef> Finish();

 private:
  void Check(const protocol::Layout::Item& item, std::span<const std::int64_t> shape) const;

  protocol::Layout layout_;
  const pipeline::Signature& signature_;
  std::optional<Buffer> buffer_;
  std::vector<char> small_;  // In its place, for what rides in a descriptor.
  char* data_ = nullptr;
  protocol::Cursor cursor_;
  std::uint64_t total_ = 0;
};

// The shape of a tensor as clients see it: for strings that of the array, which are checked and
// which `bytes` is left at.
std::vector<std::int64_t> OuterShape(std::string_view name, DType dtype,
                                     std::span<const std::int64_t> shape, std::string_view& bytes);

}  // namespace tensorferry::gateway
