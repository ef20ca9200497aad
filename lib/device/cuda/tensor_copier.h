#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "device/cuda/range_copier.h"

namespace tensorferry::device {

// Queues tensors. Long runs are copied one by one. Many short ones would cost a driver call each,
// so a kernel gathers them into the side stream's scratch memory first, or scatters them from
// there. Neighbouring tensors share the scratch memory, and cross to the host in one copy.
class TensorCopier {
 public:
  explicit TensorCopier(RangeCopier& copier) : copier_(copier) {}

  void Queue(std::span<const Move> moves, std::byte* block);

 private:
  // Part of one tensor, in the scratch memory.
  struct Launch {
    const Move* move;
    PackedRange range;
  };

  // False if the kernel or its memory cannot be had.
  bool PrepareKernel(const Move& move);
  void AddToBatch(const Move& move, std::byte* packed);
  void QueueBatch();
  void QueueKernel(const Launch& launch, CUdeviceptr packed);

  RangeCopier& copier_;
  CUfunction kernel_ = nullptr;
  std::vector<Launch> batch_;
  std::span<std::byte> batch_bytes_;  // On the host.
  CUdeviceptr plan_ = 0;
  std::vector<std::int64_t> uploaded_plan_;  // The layers of a KV cache all share one plan.
};

}  // namespace tensorferry::device
