#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "device/geometry.h"
#include "io/task_queues.h"

namespace tensorferry::internal {

// The threads that help a caller with a large copy, since one core cannot fill the memory bus. The
// caller starts at once, and waits only for pieces that a helper has begun. So a helper that is
// busy, or gets no core, costs next to nothing.
class ParallelCopier {
 public:
  // Part of a caller's tensor, and where the whole of it lies packed.
  struct Part {
    const void* tensor;
    const std::byte* packed;
    const device::Geometry* geometry;
    device::PackedRange range;
  };

  // Smaller copies finish before a helper thread would wake, so the caller does them alone.
  static constexpr std::size_t kLeastBytes = 1 << 20;

  // `threads` includes the caller.
  ParallelCopier(io::TaskQueues& task_queues, int threads);

  // No helper touches the parts' memory once one of these has returned, or has thrown for an
  // interrupt. `on_progress` is given the first place that is still to be written, by one thread at
  // a time.
  using OnProgress = std::function<void(const std::byte*)>;
  void Gather(std::span<const Part> parts, const OnProgress& on_progress = nullptr);
  void Scatter(std::span<const Part> parts);

 private:
  class Job;

  void Run(const std::shared_ptr<Job>& job);

  io::TaskQueues& task_queues_;
  // By helper. One that starts while the endpoint closes can outlive this.
  const std::shared_ptr<std::vector<std::atomic<bool>>> busy_;
};

}  // namespace tensorferry::internal
