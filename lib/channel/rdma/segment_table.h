#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "base/log.h"
#include "base/mutex.h"
#include "channel/rdma/domain.h"

namespace tensorferry::channel::rdma {

using Domains = std::vector<std::shared_ptr<const Domain>>;

struct RegisteredSegment {
  std::span<std::byte> bytes;
  std::vector<MemoryRegion> regions;  // By device.
};

// The segments of our arena that are registered. The pinner adds each once. Thread-safe.
class SegmentTable {
 public:
  explicit SegmentTable(Domains domains) : domains_(std::move(domains)) {}

  // It stays registered for as long as the result lives. Null, with a warning, if that is refused.
  std::shared_ptr<RegisteredSegment> Add(std::span<std::byte> segment);
  // Null unless `address` lies in one.
  std::shared_ptr<const RegisteredSegment> Find(const std::byte* address) const;

 private:
  const Domains domains_;
  base::RateLimit warnings_{std::chrono::minutes(10)};
  mutable base::Mutex mutex_;
  std::map<const std::byte*, std::weak_ptr<const RegisteredSegment>> by_address_
      TF_GUARDED_BY(mutex_);
};

}  // namespace tensorferry::channel::rdma
