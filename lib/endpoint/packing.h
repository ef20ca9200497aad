#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "protocol/parcel.h"
#include "tensorferry/endpoint.h"

// From a caller's tensors to one payload.
namespace tensorferry::internal {

// Checks a message against the limits, and lays it out. Throws InvalidArgument.
std::shared_ptr<protocol::Contents> Describe(TensorList tensors, const std::string& request_id,
                                             const std::string& key, const std::string& meta);

// Whether the tensor's elements are one run, in row-major order.
bool IsDense(const TensorRef& tensor);

// Copies the tensors to their places. The padding is zeroed, since it may cross the network.
void Pack(TensorList tensors, const protocol::Layout& layout, std::byte* payload);

// xxh3 of all that the receiver is shown, wherever in the payload the tensors lie.
std::uint64_t Checksum(const protocol::Contents& contents, const std::byte* payload);

}  // namespace tensorferry::internal
