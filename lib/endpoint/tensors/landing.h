#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "device/transfer.h"
#include "endpoint/tensors/parallel_copier.h"
#include "protocol/messages.h"
#include "tensorferry/message.h"

namespace tensorferry::internal {

// Throws InvalidArgument unless a dense tensor of this dtype and shape can be copied to `out`.
void RequireFit(std::string_view name, DType dtype, std::span<const std::int64_t> shape,
                const TensorOut& out);

// Copies the answer to one get into the caller's targets, part by part while it arrives.
class Landing {
 public:
  // Make it at the call: targets on GPUs are written after the work that their streams hold at this
  // moment. Throws InvalidArgument.
  Landing(std::vector<TensorOut> targets, ParallelCopier& copier);
  ~Landing() { AwaitCopies(); }
  Landing(const Landing&) = delete;
  Landing& operator=(const Landing&) = delete;

  // Those that a channel may fill itself. What it has put there is not copied again.
  protocol::LentTargets LendableTargets() const;

  // Starts to copy what has arrived since the last call. No target is written unless all fit.
  void Land(const protocol::Arrival& arrival, base::Time deadline);
  // Copies the rest, waits for it, and returns the message without the tensors that had targets.
  Message Finish(const Message& message, base::Time deadline);
  // No target is written once this has returned. No timeout or interrupt ends it.
  void AwaitCopies();

 private:
  struct Target {
    TensorOut out;
    device::Geometry geometry;
    std::uint64_t offset = 0;  // In the payload.
    const std::byte* packed = nullptr;
    std::uint64_t done = 0;
  };

  void Begin(const protocol::MessageHeader& header, base::Time deadline);
  // Up to `end` of the payload. `memory` holds what is read.
  void CopyUpTo(std::uint64_t end, std::shared_ptr<const void> memory);

  std::vector<Target> targets_;
  std::vector<Device> marks_;
  ParallelCopier& copier_;
  bool has_begun_ = false;
  std::vector<std::shared_ptr<device::Completion>> copies_;
};

}  // namespace tensorferry::internal
