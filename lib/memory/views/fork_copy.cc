#include "memory/views/fork_copy.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

#include "memory/sizes.h"
#include "tensorferry/config.h"

namespace tensorferry::memory {
namespace {

constexpr std::size_t kLeastMappedBytes = kMiB;
constexpr std::size_t kComparedBytes = 64 * kKiB;

void WriteToInaccessible(std::span<std::byte> target, const std::byte* from) {
  const Pages pages = Widen(target);
  if (!pages.empty() && ::mprotect(pages.data(), pages.size(), PROT_READ | PROT_WRITE) == 0)
    std::memcpy(target.data(), from, target.size());
}

}  // namespace

ForkCopy::ForkCopy(std::span<std::byte> source) : source_(source) {
  if (source.size() < kLeastMappedBytes) {
    small_.assign(source.begin(), source.end());
    copy_ = small_.data();
    return;
  }
  const Pages whole = Widen(source);
  void* const address =
      ::mmap(nullptr, whole.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  ::madvise(address, whole.size(), MADV_HUGEPAGE);
  pages_ = {static_cast<std::byte*>(address), whole.size()};
  copy_ = pages_.data() + (source.data() - whole.data());
  std::memcpy(copy_, source.data(), source.size());
}

ForkCopy::ForkCopy(ForkCopy&& other) noexcept
    : source_(other.source_),
      pages_(std::exchange(other.pages_, {})),
      small_(std::move(other.small_)),
      copy_(other.copy_) {}

ForkCopy::~ForkCopy() {
  if (!pages_.empty()) ::munmap(pages_.data(), pages_.size());
}

void ForkCopy::Refresh() {
  for (std::size_t at = 0; at < source_.size(); at += kComparedBytes) {
    const std::size_t size = std::min(kComparedBytes, source_.size() - at);
    if (std::memcmp(copy_ + at, &source_[at], size) != 0)
      std::memcpy(copy_ + at, &source_[at], size);
  }
}

void ForkCopy::Install() {
  if (pages_.empty()) return WriteToInaccessible(source_, copy_);
  // The first and last pages may also hold bytes of another snapshot, so they are not replaced.
  const std::size_t head = PageSize() - static_cast<std::size_t>(copy_ - pages_.data());
  const std::size_t inner = pages_.size() - 2 * PageSize();
  WriteToInaccessible(source_.first(head), copy_);
  WriteToInaccessible(source_.subspan(head + inner), copy_ + head + inner);
  if (::mremap(copy_ + head, inner, inner, MREMAP_MAYMOVE | MREMAP_FIXED, &source_[head]) ==
      MAP_FAILED) {
    WriteToInaccessible(source_.subspan(head, inner), copy_ + head);
  }
  pages_ = {};
}

}  // namespace tensorferry::memory
