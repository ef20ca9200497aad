#include "protocol/payload.h"

#include <utility>

#include "protocol/limits.h"

namespace tensorferry::protocol {

Region Region::OnHeap(std::uint64_t size) {
  if (size == 0) return {};
  // Aligning by hand is several times as fast as glibc's aligned allocation.
  std::size_t room = size + kTensorAlignment;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): the block and its count take one allocation
  auto keep = std::make_shared_for_overwrite<std::byte[]>(room);
  void* data = keep.get();
  std::align(kTensorAlignment, size, data, room);
  return {std::move(keep), static_cast<std::byte*>(data), size};
}

}  // namespace tensorferry::protocol
