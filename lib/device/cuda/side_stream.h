#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "base/mutex.h"
#include "device/cuda/context.h"
#include "device/transfer.h"
#include "io/background_queue.h"

namespace tensorferry::device {

// A CUDA stream of the library's own, with its buffers and a thread that sleeps until its copies
// end. A device has a few, made as they are needed and kept for the life of the process, so that
// one caller's slow stream does not hold up another's copies.
class SideStream {
 public:
  static constexpr std::uint64_t kBounceBytes = 2 * kMiB;
  static constexpr std::uint64_t kScratchBytes = 16 * kMiB;

  // Gives this thread sole use of a stream until the pointer is dropped. It prefers one whose work
  // waits only for `caller`. This and all the calls below need a Context::Scope.
  static std::shared_ptr<SideStream> Acquire(const Context& context, CUstream caller,
                                             const std::shared_ptr<void>& mark, Direction direction,
                                             const WaitLimit& waiting);

  explicit SideStream(const Context& context);

  const Context& context() const { return context_; }
  CUstream stream() const { return stream_; }

  // Runs `then` on the side stream's thread, and destroys it there, once all the queued work has
  // succeeded or failed. It must be quick, and neither wait nor throw.
  using Then = std::function<void(const std::optional<Error>& failure)>;
  void After(Then then);

  // kBounceBytes of host memory, pinned if the driver grants that. Dropping it returns it to the
  // stream.
  std::shared_ptr<std::byte> AcquireBounce(const WaitLimit& waiting);

  // Device memory for work that is ordered by this stream. Each is 0 if the GPU has no room.
  CUdeviceptr Scratch();
  CUdeviceptr PlanMemory(std::uint64_t bytes);

 private:
  struct Pool;

  void CreateStream();
  std::byte* AllocateBounce();
  CUdeviceptr Allocate(std::uint64_t bytes) const;

  const Context& context_;
  CUstream stream_ = nullptr;
  io::BackgroundQueue waiter_{"tf-gpu", std::chrono::seconds(2)};
  std::atomic<std::uint64_t> unfinished_{0};

  base::Mutex bounce_mutex_;
  std::condition_variable bounce_returned_;
  std::vector<std::byte*> free_bounces_ TF_GUARDED_BY(bounce_mutex_);

  // Only the thread that has acquired the stream uses these.
  std::size_t bounces_ = 0;
  CUdeviceptr scratch_ = 0;
  CUdeviceptr plan_memory_ = 0;
  std::uint64_t plan_bytes_ = 0;
};

}  // namespace tensorferry::device
