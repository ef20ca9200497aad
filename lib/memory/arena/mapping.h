#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/fork.h"

namespace tensorferry::memory {

// Owns a writable mapping of a file, which faults in a forked child. If the kernel refuses the
// mapping, the object is empty and errno is set.
class Mapping {
 public:
  static Mapping OfFile(int fd, std::uint64_t size);

  // Part of a file, from a page's start. A write changes this mapping alone.
  static Mapping CopyOnWrite(int fd, std::uint64_t offset, std::uint64_t size);

  // A second mapping of the pages of the shared mapping at `address`.
  static Mapping AliasOf(void* address, std::uint64_t size);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept { Swap(other); }
  Mapping& operator=(Mapping&& other) noexcept {
    Mapping(std::move(other)).Swap(*this);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }
  explicit operator bool() const { return data_ != nullptr; }

 private:
  Mapping(const base::ForkGuard& guard, void* address, std::uint64_t size);
  void Swap(Mapping& other) noexcept;

  std::byte* data_ = nullptr;
  std::uint64_t size_ = 0;
  base::ForkStamp fork_stamp_;
};

}  // namespace tensorferry::memory
