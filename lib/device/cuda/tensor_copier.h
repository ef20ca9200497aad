#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/cuda/range_copier.h"

namespace tensorferry::device {

// Queues whole tensors. Long runs are copied one by one. Many short ones would cost a driver call
// each, so a kernel gathers them into the side stream's scratch memory first, or scatters them from
// there.
class TensorCopier {
 public:
  explicit TensorCopier(RangeCopier& copier) : copier_(copier) {}

  void Queue(Direction direction, const Move& move, std::byte* block);

 private:
  // False, with nothing queued, if the kernel or its memory cannot be had.
  bool QueueByKernel(Direction direction, const Move& move, std::byte* host);

  RangeCopier& copier_;
  std::vector<std::int64_t> uploaded_plan_;  // The layers of a KV cache all share one plan.
};

}  // namespace tensorferry::device
