#include "channel/rdma/segment_table.h"

#include <iterator>

#include "base/text.h"

namespace tensorferry::channel::rdma {

std::shared_ptr<RegisteredSegment> SegmentTable::Add(std::span<std::byte> segment) try {
  const auto registered = std::make_shared<RegisteredSegment>(RegisteredSegment{segment});
  for (const auto& domain : domains_) registered->regions.emplace_back(domain, segment);
  const base::MutexLock lock(mutex_);
  std::erase_if(by_address_, [](const auto& entry) { return entry.second.expired(); });
  by_address_[segment.data()] = registered;
  return registered;
} catch (const std::exception& error) {
  if (warnings_.Allow()) {
    base::Log(LogLevel::kWarning,
              "a segment of {} cannot be registered for RDMA, so TCP carries what it holds: {}. "
              "Check ulimit -l",
              base::FormatBytes(segment.size()), error.what());
  }
  return nullptr;
}

std::shared_ptr<const RegisteredSegment> SegmentTable::Find(const std::byte* address) const {
  const base::MutexLock lock(mutex_);
  const auto after = by_address_.upper_bound(address);
  auto segment = after != by_address_.begin() ? std::prev(after)->second.lock() : nullptr;
  return segment && std::less<>()(address, std::to_address(segment->bytes.end())) ? segment
                                                                                  : nullptr;
}

}  // namespace tensorferry::channel::rdma
