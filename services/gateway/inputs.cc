#include "gateway/inputs.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "endpoint/service_access.h"
#include "endpoint/tensors/strings.h"

namespace tensorferry::gateway {
namespace {

// Up to this size a send copies the inputs anyway, so a buffer in the arena would save nothing.
constexpr std::uint64_t kSmallRequestBytes = 16 * kKiB;

}  // namespace

std::vector<std::int64_t> OuterShape(std::string_view name, DType dtype,
                                     std::span<const std::int64_t> shape, std::string_view& bytes) {
  if (dtype != kStrings) return {shape.begin(), shape.end()};
  std::vector<std::int64_t> outer = internal::TakeStringsShape(name, bytes);
  internal::ReadStrings(name, outer, bytes, nullptr);
  return outer;
}

Inputs::Inputs(protocol::Layout layout, const pipeline::Signature& signature,
               Admission::RequestReservation& reservation)
    : layout_(std::move(layout)), signature_(signature) {
  for (std::size_t i = 0; i < layout_.size(); ++i) {
    if (layout_[i].dtype != kStrings) Check(layout_[i], layout_[i].shape);
  }
  reservation.Charge(layout_.end());
}

std::uint64_t Inputs::arena_bytes() const {
  return layout_.end() <= kSmallRequestBytes ? 0 : layout_.end();
}

std::uint64_t Inputs::bytes_to_check() const {
  std::uint64_t bytes = layout_.footprint();
  for (std::size_t i = 0; i < layout_.size(); ++i)
    bytes += layout_[i].dtype == kStrings ? layout_[i].nbytes : 0;
  return bytes;
}

void Inputs::Allocate(Endpoint& endpoint, std::shared_ptr<void> lease) {
  if (arena_bytes() == 0) {
    small_.resize(layout_.end());
    data_ = small_.data();
    return;
  }
  buffer_ = endpoint.Empty({static_cast<std::int64_t>(layout_.end())}, kUInt8);
  internal::KeepUntilFreed(*buffer_, std::move(lease));
  data_ = static_cast<char*>(buffer_->data());
  // The padding would otherwise carry an earlier request's bytes to another node.
  for (std::size_t i = 1; i < layout_.size(); ++i) {
    std::fill(data_ + layout_[i - 1].offset + layout_[i - 1].nbytes, data_ + layout_[i].offset, 0);
  }
}

void Inputs::Check(const protocol::Layout::Item& item, std::span<const std::int64_t> shape) const {
  if (const auto problem = signature_.Check("input", item.name, item.dtype, shape))
    throw InvalidArgument(*problem);
}

void Inputs::Append(std::string_view bytes) {
  total_ += bytes.size();
  if (total_ > layout_.nbytes()) {
    throw InvalidArgument(
        fmt::format("the tensors have {} bytes, and more have come", layout_.nbytes()));
  }
  cursor_.Advance(
      layout_, bytes.size(),
      [&](std::size_t index, std::uint64_t within, std::uint64_t done, std::uint64_t count) {
        bytes.copy(data_ + layout_[index].offset + within, count, done);
      });
}

internal::HeldTensors Inputs::Finish(const Endpoint& endpoint) {
  if (total_ < layout_.nbytes()) {
    throw InvalidArgument(
        fmt::format("the tensors have {} bytes, and only {} have come", layout_.nbytes(), total_));
  }
  std::vector<TensorRef> tensors;
  tensors.reserve(layout_.size());
  for (std::size_t i = 0; i < layout_.size(); ++i) {
    const protocol::Layout::Item item = layout_[i];
    std::string_view bytes(data_ + item.offset, item.nbytes);
    TensorRef& tensor = tensors.emplace_back(buffer_ ? buffer_->Ref("") : TensorRef());
    tensor.name = item.name;
    tensor.data = bytes.data();
    tensor.dtype = item.dtype;
    tensor.shape.assign(item.shape.begin(), item.shape.end());
    if (item.dtype == kStrings) Check(item, OuterShape(item.name, item.dtype, item.shape, bytes));
  }
  return {endpoint, tensors, Duration::zero(), nullptr};
}

}  // namespace tensorferry::gateway
