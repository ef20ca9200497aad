#include "memory/arena/mapping.h"

#include <sys/mman.h>

namespace tensorferry::memory {

Mapping Mapping::OfFile(int fd, std::uint64_t size) {
  const base::ForkGuard guard;
  return {guard, ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), size};
}

Mapping Mapping::CopyOnWrite(int fd, std::uint64_t offset, std::uint64_t size) {
  const base::ForkGuard guard;
  return {guard,
          ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd,
                 static_cast<off_t>(offset)),
          size};
}

Mapping Mapping::AliasOf(void* address, std::uint64_t size) {
  const base::ForkGuard guard;
  // An old size of 0 duplicates instead of moving, and needs no file descriptor.
  return {guard, ::mremap(address, 0, size, MREMAP_MAYMOVE), size};
}

Mapping::Mapping(const base::ForkGuard& guard, void* address, std::uint64_t size) {
  if (address == MAP_FAILED) return;
  data_ = static_cast<std::byte*>(address);
  size_ = size;
  ::madvise(address, size, MADV_DONTFORK);
  guard.AddMapping(address, size);
}

Mapping::~Mapping() {
  if (data_ == nullptr || fork_stamp_.inherited()) return;
  base::ForkGuard().RemoveMapping(data_);
  // This is slow when it frees a large file, so the guard is not held. A child forked meanwhile
  // does not reserve the range, and need not: nothing points into it any more.
  ::munmap(data_, size_);
}

void Mapping::Swap(Mapping& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(fork_stamp_, other.fork_stamp_);
}

}  // namespace tensorferry::memory
