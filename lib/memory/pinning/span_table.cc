#include "memory/pinning/span_table.h"

#include <iterator>
#include <utility>

#include "memory/sizes.h"

namespace tensorferry::memory {

void SpanTable::Set(const std::byte* begin, Entry entry) {
  const base::MutexLock lock(mutex_);
  ++version_;
  entries_[begin] = std::move(entry);
}

void SpanTable::Erase(std::span<const std::byte> bytes) {
  const base::MutexLock lock(mutex_);
  ++version_;
  entries_.erase(entries_.lower_bound(bytes.data()),
                 entries_.lower_bound(bytes.data() + bytes.size()));
}

HostSpan SpanTable::At(const std::byte* address) const {
  const base::MutexLock lock(mutex_);
  const auto after = entries_.upper_bound(address);
  HostSpan span{.begin = address, .size = kUnlimited, .version = version_};
  if (after != entries_.end()) span.size = after->first - address;
  if (after == entries_.begin()) return span;
  const auto& [begin, entry] = *std::prev(after);
  const auto offset = static_cast<std::size_t>(address - begin);
  if (offset >= entry.size) return span;
  std::shared_ptr<void> use = entry.registered != nullptr ? UseCount::Begin(entry.uses) : nullptr;
  return {.begin = address,
          .size = entry.size - offset,
          .registered = use ? entry.registered + offset : nullptr,
          .read_only = entry.read_only,
          .is_ours = true,
          .use = use,
          .version = version_};
}

}  // namespace tensorferry::memory
