#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/cuda/copier.h"

namespace tensorferry::device {

// Queues whole tensors. Long runs are copied one by one. Many short ones would cost a driver call
// each, so a kernel gathers them into the lane's scratch memory first, or scatters them from there.
class Shuffler {
 public:
  explicit Shuffler(Copier& copier) : copier_(copier) {}

  void Queue(Direction direction, const Move& move, std::byte* block);

 private:
  // False, with nothing queued, if the kernel or its memory cannot be had.
  bool QueueByKernel(Direction direction, const Move& move, std::byte* host);

  Copier& copier_;
  std::vector<std::int64_t> uploaded_plan_;  // The layers of a KV cache all have the same.
};

}  // namespace tensorferry::device
