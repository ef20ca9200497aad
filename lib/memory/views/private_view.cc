#include "memory/views/private_view.h"

#include <cstring>
#include <new>
#include <utility>

#include "memory/arena/segment.h"
#include "memory/pinning/pages.h"
#include "memory/staging.h"

namespace tensorferry::memory {
namespace {

// Below this, a copy costs less than a mapping and its page faults.
constexpr std::size_t kLeastCopyOnWriteBytes = 256 * kKiB;

}  // namespace

PrivateView::PrivateView(std::span<std::byte> block, const ByteRanges& used,
                         std::shared_ptr<const void> keep)
    : block_(block.data()), keep_(std::move(keep)) {
  if (block.size() >= kLeastCopyOnWriteBytes && Map(block)) {
    ByteRanges mapped;
    for (const auto range : used) mapped.emplace_back(Translate(range.data()), range.size());
    inheritable_.emplace(Inheritable::Kind::kMapped, [mapped] { return mapped; });
    return;
  }
  constexpr std::align_val_t kAlignment{kSlotAlignment};
  copy_.reset(::operator new(block.size(), kAlignment),
              [](void* copy) { ::operator delete(copy, kAlignment); });
  data_ = static_cast<std::byte*>(copy_.get());
  for (const auto range : used) std::memcpy(Translate(range.data()), range.data(), range.size());
}

bool PrivateView::Map(std::span<std::byte> block) {
  const Segment* const segment = Segment::Containing(block.data());
  if (segment == nullptr || segment->fd() < 0) return false;
  const Pages pages = Widen(block);
  mapping_ = Mapping::CopyOnWrite(
      segment->fd(), static_cast<std::uint64_t>(pages.data() - segment->data()), pages.size());
  if (mapping_) data_ = mapping_.data() + (block.data() - pages.data());
  return static_cast<bool>(mapping_);
}

}  // namespace tensorferry::memory
