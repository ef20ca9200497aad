#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "device/backend.h"
#include "device/cuda/tensor_copier.h"
#include "device/registration.h"

namespace tensorferry::device {
namespace {

// A kernel that touched a wrong address would end the whole context, and the application with it.
void RequireOnDevice(const Context& context, const Move& move, std::int64_t offset) {
  unsigned type = 0;
  int ordinal = -1;
  unsigned managed = 0;
  std::array attributes = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                           CU_POINTER_ATTRIBUTE_IS_MANAGED};
  std::array<void*, 3> answers = {&type, &ordinal, &managed};
  TF_CUDA_CHECK(context, cuPointerGetAttributes, attributes.size(), attributes.data(),
                answers.data(), reinterpret_cast<CUdeviceptr>(move.data) + offset);
  const bool on_a_device = type == CU_MEMORYTYPE_DEVICE;
  if (managed != 0 || (on_a_device && ordinal == context.ordinal())) return;
  throw InvalidArgument(
      fmt::format("tensor {}: it is said to be on CUDA device {}, but its byte at offset {} is {}",
                  base::Quote(move.name), context.ordinal(), offset,
                  on_a_device ? fmt::format("on device {}", ordinal) : "not in any GPU's memory"));
}

class CudaTransfer final : public Transfer {
 public:
  CudaTransfer(Direction direction, std::vector<Move> moves, StreamOrder later)
      : direction_(direction), order_(later) {
    for (Move& move : moves) {
      Group& group = GroupOf(move);
      const Context::Scope scope(*group.context);
      RequireOnDevice(*group.context, move, move.geometry.lowest());
      RequireOnDevice(*group.context, move, move.geometry.highest());
      if (!group.ready) RecordReady(group, move);
      group.moves.push_back(std::move(move));
    }
  }

  void Start(std::byte* block, const std::shared_ptr<Completion>& completion,
             const WaitLimit& waiting) override {
    for (Group& group : groups_) {
      const Context& context = *group.context;
      StartRegistration(context.ordinal());
      const Context::Scope scope(context);
      RangeCopier copier(SideStream::Acquire(context, group.caller, direction_, waiting),
                         completion, waiting);
      CUstream side = copier.side().stream();
      TF_CUDA_CHECK(context, cuStreamWaitEvent, side, std::exchange(group.ready, {}).get(), 0);
      try {
        TensorCopier tensors(copier);
        for (const Move& move : group.moves) tensors.Queue(direction_, move, block);
      } catch (...) {
        // The caller may reuse the target at once, and what was queued must not land on top.
        OrderCallerAfter(group, side);
        throw;
      }
      OrderCallerAfter(group, side);
    }
  }

 private:
  // The tensors of one stream.
  struct Group {
    const Context* context = nullptr;
    CUstream caller = nullptr;
    Event ready;
    std::vector<Move> moves;
  };

  Group& GroupOf(const Move& move) {
    auto* const caller = static_cast<CUstream>(move.device.stream);
    const auto found = std::find_if(groups_.begin(), groups_.end(), [&](const Group& group) {
      return group.context->ordinal() == move.device.ordinal && group.caller == caller;
    });
    if (found != groups_.end()) return *found;
    try {
      return groups_.emplace_back(Group{&Context::Of(move.device.ordinal), caller});
    } catch (const ConfigError& error) {
      throw ConfigError(
          fmt::format("tensor {} is on a GPU, but {}", base::Quote(move.name), error.what()));
    }
  }

  static void RecordReady(Group& group, const Move& move) {
    if (const int ordinal = group.context->OrdinalOf(group.caller);
        ordinal != move.device.ordinal) {
      throw InvalidArgument(
          fmt::format("tensor {}: it is on CUDA device {}, and its stream is on device {}",
                      base::Quote(move.name), move.device.ordinal, ordinal));
    }
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    TF_CUDA_CHECK(*group.context, cuStreamIsCapturing, group.caller, &status);
    if (status != CU_STREAM_CAPTURE_STATUS_NONE) {
      throw InvalidArgument(fmt::format(
          "tensor {}: its stream is capturing a CUDA graph, which cannot hold a transfer",
          base::Quote(move.name)));
    }
    group.ready = RecordEvent(*group.context, group.caller);
  }

  void OrderCallerAfter(const Group& group, CUstream side) const {
    if (order_ != StreamOrder::kFollows) return;
    const Event copied = RecordEvent(*group.context, side);
    TF_CUDA_CHECK(*group.context, cuStreamWaitEvent, group.caller, copied.get(), 0);
  }

  Direction direction_;
  StreamOrder order_;
  std::vector<Group> groups_;
};

}  // namespace

std::unique_ptr<Transfer> PlanCudaTransfer(Direction direction, std::vector<Move> moves,
                                           StreamOrder later) {
  return std::make_unique<CudaTransfer>(direction, std::move(moves), later);
}

}  // namespace tensorferry::device
