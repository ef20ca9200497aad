#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "memory/pinning/pages.h"

namespace tensorferry::memory {

// A copy of some bytes in ordinary memory, which a forked child inherits and can put in their
// place.
class ForkCopy {
 public:
  // Throws std::bad_alloc.
  explicit ForkCopy(std::span<std::byte> source);
  ForkCopy(ForkCopy&& other) noexcept;
  ForkCopy& operator=(ForkCopy&&) = delete;
  ~ForkCopy();

  std::uint64_t size() const { return source_.size(); }

  // Copies what has changed in the source. Other pages stay shared with earlier children.
  void Refresh();

  // For a forked child, where the source's pages are inaccessible: makes the bytes appear there.
  void Install();

 private:
  std::span<std::byte> source_;
  // A large copy has pages of its own, which Install moves. A small one is on the heap, since a
  // process may have only so many mappings.
  Pages pages_;
  std::vector<std::byte> small_;
  std::byte* copy_ = nullptr;
};

}  // namespace tensorferry::memory
