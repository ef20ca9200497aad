#include "device/cuda/lane.h"

#include <algorithm>
#include <bit>
#include <list>
#include <map>
#include <utility>

#include "base/fork.h"
#include "base/log.h"
#include "base/text.h"

namespace tensorferry::device {
namespace {

constexpr std::size_t kLanesPerDevice = 8;
constexpr std::size_t kBouncesPerLane = 4;
constexpr std::uint64_t kLeastPlanRoom = 256 * kKiB;

}  // namespace

struct Lane::Pool {
  Lane* Pick(const Context& context, CUstream caller, Direction direction) {
    std::list<Lane>& lanes = by_ordinal[context.ordinal()];
    Lane* calmest = nullptr;
    for (Lane& lane : lanes) {
      if (lane.taken_) continue;
      if (lane.last_caller_ == caller && lane.last_direction_ == direction) return &lane;
      if (calmest == nullptr || lane.unfinished_ < calmest->unfinished_) calmest = &lane;
    }
    const bool any_idle = calmest != nullptr && calmest->unfinished_ == 0;
    return any_idle || lanes.size() == kLanesPerDevice ? calmest : &lanes.emplace_back(context);
  }

  std::mutex mutex;
  std::condition_variable returned;
  std::map<int, std::list<Lane>> by_ordinal;
};

std::shared_ptr<Lane> Lane::Take(const Context& context, CUstream caller, Direction direction,
                                 const Waiting& waiting) {
  Pool& pool = base::PerProcess<Pool>();
  Lane* lane = nullptr;
  waiting.Until(0, [&](base::Time until) {
    std::unique_lock lock(pool.mutex);
    if (!pool.returned.wait_until(lock, until, [&] {
          lane = pool.Pick(context, caller, direction);
          return lane != nullptr;
        })) {
      return false;
    }
    lane->taken_ = true;
    lane->last_caller_ = caller;
    lane->last_direction_ = direction;
    return true;
  });
  return {lane, [&pool](Lane* taken) {
            const std::lock_guard lock(pool.mutex);
            taken->taken_ = false;
            pool.returned.notify_all();
          }};
}

// With the highest priority, so that a gather takes the next free multiprocessor.
Lane::Lane(const Context& context) : context_(context) {
  int least = 0;
  int greatest = 0;
  TF_CUDA_CHECK(context, cuCtxGetStreamPriorityRange, &least, &greatest);
  TF_CUDA_CHECK(context, cuStreamCreateWithPriority, &stream_, CU_STREAM_NON_BLOCKING, greatest);
  free_bounces_.reserve(kBouncesPerLane);
}

// Not a host function, since the driver never calls those after an error in the context.
void Lane::After(Then then) {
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
    // Then the event says nothing of the copies, which may still be running.
    if (failure) driver.call_cuStreamSynchronize(stream_);
    event = nullptr;
    --unfinished_;
    then(failure);
  });
}

std::shared_ptr<std::byte> Lane::TakeBounce(const Waiting& waiting) {
  std::byte* buffer = nullptr;
  const auto take_by = [&](base::Time until) {
    std::unique_lock lock(bounce_mutex_);
    if (!bounce_returned_.wait_until(
            lock, until, [this] { return !free_bounces_.empty() || bounces_ < kBouncesPerLane; })) {
      return false;
    }
    if (free_bounces_.empty()) return true;
    buffer = free_bounces_.back();
    free_bounces_.pop_back();
    return true;
  };
  waiting.Until(kBouncesPerLane * kBounceBytes, take_by);
  return {buffer != nullptr ? buffer : AllocateBounce(), [this](std::byte* used) {
            const std::lock_guard lock(bounce_mutex_);
            free_bounces_.push_back(used);
            bounce_returned_.notify_one();
          }};
}

std::byte* Lane::AllocateBounce() {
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

CUdeviceptr Lane::Allocate(std::uint64_t bytes) const {
  CUdeviceptr memory = 0;
  const CUresult result = context_.driver().call_cuMemAlloc(&memory, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return 0;
  context_.Check(result, "cuMemAlloc");
  return memory;
}

CUdeviceptr Lane::Scratch() {
  if (scratch_ == 0) scratch_ = Allocate(kScratchBytes);
  return scratch_;
}

// An outgrown block stays, as freeing it would wait for the whole device. Each is at least twice
// the one before.
CUdeviceptr Lane::PlanRoom(std::uint64_t bytes) {
  if (bytes <= plan_room_bytes_) return plan_room_;
  const std::uint64_t size = std::bit_ceil(std::max(bytes, kLeastPlanRoom));
  const CUdeviceptr room = Allocate(size);
  if (room == 0) return 0;
  plan_room_bytes_ = size;
  return plan_room_ = room;
}

}  // namespace tensorferry::device
