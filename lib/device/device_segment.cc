#include "device/device_segment.h"

#include <iterator>
#include <map>

#include "base/fork.h"
#include "base/mutex.h"
#include "io/background_queue.h"

namespace tensorferry::device {
namespace {

struct MappedSegments {
  // Unmapping can wait for the GPU's running work.
  io::BackgroundQueue unmapping{"tf-gpu-unmap"};
  base::Mutex mutex;
  std::map<const void*, std::weak_ptr<DeviceSegment>> by_address TF_GUARDED_BY(mutex);
};

}  // namespace

std::shared_ptr<DeviceSegment> DeviceSegment::Share(std::unique_ptr<DeviceSegment> segment) {
  auto& mapped = base::PerProcess<MappedSegments>();
  std::shared_ptr<DeviceSegment> shared(
      segment.release(), [&mapped, fork_stamp = base::ForkStamp()](DeviceSegment* dropped) {
        if (fork_stamp.inherited()) return;
        {
          const base::MutexLock lock(mapped.mutex);
          mapped.by_address.erase(dropped->data());
        }
        mapped.unmapping.Post([dropped] { delete dropped; });
      });
  const base::MutexLock lock(mapped.mutex);
  mapped.by_address[shared->data()] = shared;
  return shared;
}

std::shared_ptr<DeviceSegment> DeviceSegment::Containing(const void* address) {
  auto& mapped = base::PerProcess<MappedSegments>();
  base::MutexLock lock(mapped.mutex);
  const auto after = mapped.by_address.upper_bound(address);
  if (after == mapped.by_address.begin()) return nullptr;
  std::shared_ptr<DeviceSegment> segment = std::prev(after)->second.lock();
  lock.unlock();
  const bool contains =
      segment && std::less<>()(address, segment->data() + segment->description_.size);
  return contains ? segment : nullptr;
}

}  // namespace tensorferry::device
