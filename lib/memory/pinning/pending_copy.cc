#include "memory/pinning/pending_copy.h"

#include <algorithm>
#include <condition_variable>
#include <limits>
#include <map>

#include "base/fork.h"
#include "base/mutex.h"

namespace tensorferry::memory {
namespace {

struct PendingCopies {
  struct Extent {
    std::uintptr_t begin = std::numeric_limits<std::uintptr_t>::max();
    std::uintptr_t end = 0;
  };

  base::Mutex mutex;
  std::condition_variable ended;
  std::uint64_t last_id TF_GUARDED_BY(mutex) = 0;
  std::map<std::uint64_t, Extent> by_id TF_GUARDED_BY(mutex);
};

}  // namespace

void PendingCopy::AwaitAll(std::span<const std::byte> range) {
  if (range.empty()) return;
  auto& copies = base::PerProcess<PendingCopies>();
  const auto begin = reinterpret_cast<std::uintptr_t>(range.data());
  base::MutexLock lock(copies.mutex);
  copies.ended.wait(lock, [&, last = copies.last_id]() TF_REQUIRES(copies.mutex) {
    return std::none_of(copies.by_id.begin(), copies.by_id.upper_bound(last), [&](const auto& one) {
      return one.second.begin < begin + range.size() && begin < one.second.end;
    });
  });
}

PendingCopy::PendingCopy() {
  auto& copies = base::PerProcess<PendingCopies>();
  const base::MutexLock lock(copies.mutex);
  id_ = ++copies.last_id;
  copies.by_id.try_emplace(id_);
}

PendingCopy::~PendingCopy() {
  auto& copies = base::PerProcess<PendingCopies>();
  const base::MutexLock lock(copies.mutex);
  copies.by_id.erase(id_);
  copies.ended.notify_all();
}

void PendingCopy::Include(std::span<const std::byte> range) const {
  auto& copies = base::PerProcess<PendingCopies>();
  const auto begin = reinterpret_cast<std::uintptr_t>(range.data());
  const base::MutexLock lock(copies.mutex);
  PendingCopies::Extent& extent = copies.by_id.at(id_);
  extent = {std::min(extent.begin, begin), std::max(extent.end, begin + range.size())};
}

}  // namespace tensorferry::memory
