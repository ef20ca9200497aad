#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "device/cuda/context.h"
#include "device/transfer.h"
#include "io/background_queue.h"

namespace tensorferry::device {

// A side stream, with its buffers and a thread that sleeps until its copies end. A device has a
// few, made as they are needed and kept for the life of the process, so that one caller's slow
// stream does not hold up another's copies.
class Lane {
 public:
  static constexpr std::uint64_t kBounceBytes = 2 * kMiB;
  static constexpr std::uint64_t kScratchBytes = 16 * kMiB;

  // A lane for this thread alone to queue on, until the pointer is dropped. If it can, it picks one
  // whose work waits for nothing but `caller`. All that follows needs a Context::Scope.
  static std::shared_ptr<Lane> Take(const Context& context, CUstream caller, Direction direction,
                                    const Waiting& waiting);

  explicit Lane(const Context& context);

  const Context& context() const { return context_; }
  CUstream stream() const { return stream_; }

  // Runs `then` on the lane's thread, and destroys it there, once all that has been queued has
  // ended, well or not. It must be quick, and neither wait nor throw.
  using Then = std::function<void(const std::optional<Error>& failure)>;
  void After(Then then);

  // kBounceBytes of host memory, pinned if the driver grants that. It returns when dropped.
  std::shared_ptr<std::byte> TakeBounce(const Waiting& waiting);

  // Device memory for work that is ordered by this stream. Each is 0 if the GPU has no room.
  CUdeviceptr Scratch();
  CUdeviceptr PlanRoom(std::uint64_t bytes);

 private:
  struct Pool;

  std::byte* AllocateBounce();
  CUdeviceptr Allocate(std::uint64_t bytes) const;

  const Context& context_;
  CUstream stream_ = nullptr;
  io::BackgroundQueue waiter_{"tf-gpu", std::chrono::seconds(2)};
  std::atomic<std::uint64_t> unfinished_{0};

  // Under the pool's lock.
  bool taken_ = false;
  CUstream last_caller_ = nullptr;
  Direction last_direction_ = Direction::kToHost;

  std::mutex bounce_mutex_;
  std::condition_variable bounce_returned_;
  std::vector<std::byte*> free_bounces_;
  std::size_t bounces_ = 0;

  CUdeviceptr scratch_ = 0;
  CUdeviceptr plan_room_ = 0;
  std::uint64_t plan_room_bytes_ = 0;
};

}  // namespace tensorferry::device
