#include "device/device_arena.h"

#include <map>

#include "base/log.h"
#include "base/mutex.h"
#include "base/text.h"
#include "device/device_segment.h"
#include "memory/arena/allocator.h"
#include "memory/sizes.h"
#include "tensorferry/error.h"

namespace tensorferry::device {
namespace {

// A GPU that had no room for the segment may have some later.
constexpr Duration kTimeBetweenTries = std::chrono::seconds(10);

}  // namespace

struct DeviceArena::Shared {
  struct OnGpu {
    std::shared_ptr<DeviceSegment> segment;
    memory::Allocator allocator;
    base::Time next_try;
  };

  base::Mutex making;  // Held while the driver makes a segment, which `mutex` never is.
  base::RateLimit warnings{std::chrono::minutes(10)};
  base::Mutex mutex;
  std::map<int, OnGpu> by_ordinal TF_GUARDED_BY(mutex);
  Stats stats TF_GUARDED_BY(mutex);
  bool closed TF_GUARDED_BY(mutex) = false;
};

DeviceArena::DeviceArena(std::uint64_t size)
    : size_(size), shared_(base::MakeProcessBound<Shared>()) {}

void DeviceArena::MakeSegment(int ordinal) {
  const auto is_due = [&] {
    const base::MutexLock lock(shared_->mutex);
    const Shared::OnGpu& gpu = shared_->by_ordinal[ordinal];
    return !gpu.segment && !shared_->closed && base::Clock::now() >= gpu.next_try;
  };
  if (!is_due()) return;
  const base::MutexLock making(shared_->making);
  if (!is_due()) return;
  std::shared_ptr<DeviceSegment> segment;
  try {
    segment = DeviceSegment::Create(ordinal, size_);
  } catch (const Error& error) {
    if (shared_->warnings.Allow()) {
      base::Log(LogLevel::kWarning,
                "cannot make a device arena of {} (cuda.arena), so the host arena serves: {}",
                base::FormatBytes(size_), error.what());
    }
  }
  const base::MutexLock lock(shared_->mutex);
  Shared::OnGpu& gpu = shared_->by_ordinal[ordinal];
  gpu.next_try = base::Clock::now() + kTimeBetweenTries;
  if (!segment || shared_->closed) return;
  gpu.segment = segment;
  gpu.allocator.AddSegment(1, segment->description().size);
  shared_->stats.mapped_bytes += segment->description().size;
}

std::shared_ptr<memory::Slot> DeviceArena::TryReserve(int ordinal, std::uint64_t bytes) {
  MakeSegment(ordinal);
  base::MutexLock lock(shared_->mutex);
  Shared::OnGpu& gpu = shared_->by_ordinal[ordinal];
  Stats& stats = shared_->stats;
  const std::shared_ptr<DeviceSegment> segment = gpu.segment;
  const std::uint64_t size = memory::RoundUp(bytes, memory::kSlotAlignment);
  const auto allocation = segment ? gpu.allocator.Allocate(size) : std::nullopt;
  if (!allocation) {
    ++(segment ? stats.times_full : stats.times_refused);
    return nullptr;
  }
  stats.used_bytes += size;
  ++stats.live_slots;
  const std::uint64_t offset = allocation->offset();
  lock.unlock();
  return {new memory::Slot{segment->data() + offset, bytes, memory::Tier::kDevice, nullptr, offset},
          [shared = shared_, segment, ordinal, size, taken = *allocation,
           fork_stamp = base::ForkStamp()](memory::Slot* slot) {
            delete slot;
            if (fork_stamp.inherited()) return;
            const base::MutexLock freeing(shared->mutex);
            shared->by_ordinal.at(ordinal).allocator.Free(taken);
            shared->stats.used_bytes -= size;
            --shared->stats.live_slots;
          }};
}

DeviceArena::Stats DeviceArena::stats() const {
  const base::MutexLock lock(shared_->mutex);
  return shared_->stats;
}

void DeviceArena::Close() {
  const base::MutexLock lock(shared_->mutex);
  shared_->closed = true;
  shared_->stats.mapped_bytes = 0;
  for (auto& [ordinal, gpu] : shared_->by_ordinal) gpu.segment = nullptr;
}

}  // namespace tensorferry::device
