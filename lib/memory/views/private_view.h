#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "memory/arena/mapping.h"
#include "memory/views/inheritable.h"

namespace tensorferry::memory {

// A second view of a block of bytes, at another address. Nobody else can see what is written
// through it. A large block in a segment is mapped copy-on-write, and any other is copied.
class PrivateView {
 public:
  // Only the `used` parts of `block` may be read through the view. `keep` holds the block.
  PrivateView(std::span<std::byte> block, const ByteRanges& used, std::shared_ptr<const void> keep);

  // Where a byte of the block lies in the view.
  std::byte* Translate(const std::byte* address) const { return data_ + (address - block_); }

 private:
  bool Map(std::span<std::byte> block);

  const std::byte* block_;
  std::shared_ptr<const void> keep_;
  Mapping mapping_;
  std::shared_ptr<void> copy_;
  std::byte* data_ = nullptr;
  std::optional<Inheritable> inheritable_;
};

}  // namespace tensorferry::memory
