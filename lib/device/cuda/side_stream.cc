#include "device/cuda/side_stream.h"

#include <algorithm>
#include <bit>
#include <list>
#include <map>
#include <utility>

#include "base/fork.h"
#include "base/log.h"
#include "base/mutex.h"
#include "base/text.h"

namespace tensorferry::device {
namespace {

constexpr std::size_t kStreamsPerDevice = 8;
constexpr std::size_t kBouncesPerStream = 4;
constexpr std::uint64_t kLeastPlanBytes = 256 * kKiB;

}  // namespace

struct SideStream::Pool {
  struct Entry {
    explicit Entry(const Context& context) : side(context) {}

    SideStream side;
    bool taken = false;
    CUstream last_caller = nullptr;
    std::weak_ptr<void> last_mark;
    Direction last_direction = Direction::kToHost;
  };

  // Null if the device has all its streams, and each is taken.
  Entry* Pick(const Context& context, CUstream caller, const std::shared_ptr<void>& mark,
              Direction direction) TF_REQUIRES(mutex) {
    std::list<Entry>& entries = by_ordinal[context.ordinal()];
    Entry* least_busy = nullptr;
    for (Entry& entry : entries) {
      if (entry.taken) continue;
      // The caller's last copy may wait for later work than this one's mark does.
      if (entry.last_caller == caller && entry.last_direction == direction &&
          (!mark || entry.last_mark.lock() == mark))
        return &entry;
      if (least_busy == nullptr || entry.side.unfinished_ < least_busy->side.unfinished_)
        least_busy = &entry;
    }
    const bool any_idle = least_busy != nullptr && least_busy->side.unfinished_ == 0;
    return any_idle || entries.size() == kStreamsPerDevice ? least_busy
                                                           : &entries.emplace_back(context);
  }

  base::Mutex mutex;
  std::condition_variable returned;
  std::map<int, std::list<Entry>> by_ordinal TF_GUARDED_BY(mutex);
};

std::shared_ptr<SideStream> SideStream::Acquire(const Context& context, CUstream caller,
                                                const std::shared_ptr<void>& mark,
                                                Direction direction, const WaitLimit& waiting) {
  Pool& pool = base::PerProcess<Pool>();
  Pool::Entry* entry = nullptr;
  waiting.Until(0, [&](base::Time until) {
    base::MutexLock lock(pool.mutex);
    if (!pool.returned.wait_until(lock, until, [&]() TF_REQUIRES(pool.mutex) {
          entry = pool.Pick(context, caller, mark, direction);
          return entry != nullptr;
        })) {
      return false;
    }
    entry->taken = true;
    entry->last_caller = caller;
    entry->last_mark = mark;
    entry->last_direction = direction;
    return true;
  });
  std::shared_ptr<SideStream> side(&entry->side, [&pool, entry](SideStream*) {
    const base::MutexLock lock(pool.mutex);
    entry->taken = false;
    pool.returned.notify_all();
  });
  if (side->stream_ == nullptr) side->CreateStream();
  return side;
}

SideStream::SideStream(const Context& context) : context_(context) {
  free_bounces_.reserve(kBouncesPerStream);
}

// The stream has the highest priority, so that a gather takes the next free multiprocessor.
void SideStream::CreateStream() {
  int least = 0;
  int greatest = 0;
  TF_CUDA_CHECK(context_, cuCtxGetStreamPriorityRange, &least, &greatest);
  TF_CUDA_CHECK(context_, cuStreamCreateWithPriority, &stream_, CU_STREAM_NON_BLOCKING, greatest);
}

// This does not use a CUDA host function, since the driver never calls those after an error in the
// context.
void SideStream::After(Then then) {
  Event event;
  std::optional<Error> failure;
  try {
    event = RecordEvent(context_, stream_);
  } catch (const DeviceError& error) {
    failure = error;
  }
  ++unfinished_;
  waiter_.Post([this, event = std::move(event), failure, then = std::move(then)]() mutable {
    const Context::Scope scope(context_);
    const Driver& driver = context_.driver();
    const CUresult result = event ? driver.call_cuEventSynchronize(event.get()) : CUDA_SUCCESS;
    if (result != CUDA_SUCCESS) failure = context_.Explain(result, "a copy");
    // After a failure the event proves nothing, and the copies may still be running.
    if (failure) driver.call_cuStreamSynchronize(stream_);
    event = nullptr;
    --unfinished_;
    then(failure);
  });
}

std::shared_ptr<std::byte> SideStream::AcquireBounce(const WaitLimit& waiting) {
  std::byte* buffer = nullptr;
  const auto take_by = [&](base::Time until) {
    base::MutexLock lock(bounce_mutex_);
    if (!bounce_returned_.wait_until(lock, until, [this]() TF_REQUIRES(bounce_mutex_) {
          return !free_bounces_.empty() || bounces_ < kBouncesPerStream;
        })) {
      return false;
    }
    if (free_bounces_.empty()) return true;
    buffer = free_bounces_.back();
    free_bounces_.pop_back();
    return true;
  };
  waiting.Until(kBouncesPerStream * kBounceBytes, take_by);
  return {buffer != nullptr ? buffer : AllocateBounce(), [this](std::byte* used) {
            const base::MutexLock lock(bounce_mutex_);
            free_bounces_.push_back(used);
            bounce_returned_.notify_one();
          }};
}

std::byte* SideStream::AllocateBounce() {
  void* buffer = nullptr;
  const CUresult result = context_.driver().call_cuMemHostAlloc(&buffer, kBounceBytes, 0);
  if (result == CUDA_SUCCESS) {
    ProcessTraffic().bounce_buffer_bytes += kBounceBytes;
  } else {
    static base::RateLimit limit(std::chrono::hours(1));
    if (limit.Allow()) {
      base::Log(LogLevel::kWarning, "{}, so a bounce buffer of {} is not pinned, which is slower",
                context_.Explain(result, "cuMemHostAlloc").what(), base::FormatBytes(kBounceBytes));
    }
    buffer = ::operator new(kBounceBytes);
  }
  ++bounces_;
  return static_cast<std::byte*>(buffer);
}

CUdeviceptr SideStream::Allocate(std::uint64_t bytes) const {
  CUdeviceptr memory = 0;
  const CUresult result = context_.driver().call_cuMemAlloc(&memory, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return 0;
  context_.Check(result, "cuMemAlloc");
  return memory;
}

CUdeviceptr SideStream::Scratch() {
  if (scratch_ == 0) scratch_ = Allocate(kScratchBytes);
  return scratch_;
}

// An outgrown block stays, as freeing it would wait for the whole device. Each is at least twice
// the one before.
CUdeviceptr SideStream::PlanMemory(std::uint64_t bytes) {
  if (bytes <= plan_bytes_) return plan_memory_;
  const std::uint64_t size = std::bit_ceil(std::max(bytes, kLeastPlanBytes));
  const CUdeviceptr memory = Allocate(size);
  if (memory == 0) return 0;
  plan_bytes_ = size;
  return plan_memory_ = memory;
}

}  // namespace tensorferry::device
