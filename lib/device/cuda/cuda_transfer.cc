#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "base/text.h"
#include "device/backend.h"
#include "device/cuda/tensor_copier.h"
#include "device/device_segment.h"
#include "device/registration.h"
#include "memory/arena/segment.h"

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

// Marks the present end of the caller's stream. It needs a Context::Scope.
Event MarkCallersStream(const Context& context, CUstream stream) {
  if (const int ordinal = context.OrdinalOf(stream); ordinal != context.ordinal()) {
    throw InvalidArgument(fmt::format("it is on CUDA device {}, and its stream is on device {}",
                                      context.ordinal(), ordinal));
  }
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  TF_CUDA_CHECK(context, cuStreamIsCapturing, stream, &status);
  if (status != CU_STREAM_CAPTURE_STATUS_NONE)
    throw InvalidArgument("its stream is capturing a CUDA graph, which cannot hold a transfer");
  return RecordEvent(context, stream);
}

// A peer's new segment is pinned in the background. For a copy this large, waiting for that is
// quicker than going through bounce buffers.
constexpr std::uint64_t kWorthPinningBytes = 4 * kMiB;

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
      bytes_ += move.range.size();
      group.moves.push_back(std::move(move));
    }
  }

  void Start(std::byte* block, const std::shared_ptr<Completion>& completion,
             const WaitLimit& waiting) override {
    for (Group& group : groups_) {
      const Context& context = *group.context;
      if (!DeviceSegment::Containing(block + group.moves.back().offset))
        StartRegistration(context.ordinal());
      if (bytes_ >= kWorthPinningBytes) FinishPinning(group, block);
      const Context::Scope scope(context);
      RangeCopier copier(
          SideStream::Acquire(context, group.caller, group.mark != nullptr ? group.ready : nullptr,
                              direction_, waiting),
          direction_, completion, waiting);
      if (reports_progress_ && groups_.size() == 1) copier.ReportProgressFrom(block);
      CUstream side = copier.side().stream();
      TF_CUDA_CHECK(context, cuStreamWaitEvent, side, std::exchange(group.ready, {}).get(), 0);
      try {
        TensorCopier(copier).Queue(group.moves, block);
      } catch (...) {
        // The caller may reuse the target at once, and what was queued must not land on top.
        OrderCallerAfter(group, side);
        throw;
      }
      OrderCallerAfter(group, side);
    }
  }

 private:
  // The tensors of one stream, or of one mark.
  struct Group {
    const Context* context = nullptr;
    CUstream caller = nullptr;
    const void* mark = nullptr;
    Event ready;
    std::vector<Move> moves;
  };

  Group& GroupOf(const Move& move) {
    const Device& device = move.device;
    auto* const caller = static_cast<CUstream>(device.stream);
    const auto found = std::ranges::find_if(groups_, [&](const Group& group) {
      return group.context->ordinal() == device.ordinal && group.caller == caller &&
             group.mark == device.mark.get();
    });
    if (found != groups_.end()) return *found;
    try {
      return groups_.emplace_back(Group{&Context::Of(device.ordinal), caller, device.mark.get(),
                                        std::static_pointer_cast<CUevent_st>(device.mark)});
    } catch (const ConfigError& error) {
      throw ConfigError(
          fmt::format("tensor {} is on a GPU, but {}", base::Quote(move.name), error.what()));
    }
  }

  static void RecordReady(Group& group, const Move& move) try {
    group.ready = MarkCallersStream(*group.context, group.caller);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(fmt::format("tensor {}: {}", base::Quote(move.name), error.what()));
  }

  static void FinishPinning(const Group& group, const std::byte* block) {
    for (const Move& move : group.moves) {
      if (const auto* segment = memory::Segment::Containing(block + move.offset))
        segment->FinishPinning();
    }
  }

  void OrderCallerAfter(const Group& group, CUstream side) const {
    if (order_ != StreamOrder::kFollows || group.mark != nullptr) return;
    const Event copied = RecordEvent(*group.context, side);
    TF_CUDA_CHECK(*group.context, cuStreamWaitEvent, group.caller, copied.get(), 0);
  }

  Direction direction_;
  StreamOrder order_;
  std::uint64_t bytes_ = 0;
  std::vector<Group> groups_;
};

}  // namespace

std::unique_ptr<Transfer> PlanCudaTransfer(Direction direction, std::vector<Move> moves,
                                           StreamOrder later) {
  return std::make_unique<CudaTransfer>(direction, std::move(moves), later);
}

int DeviceForManaged(const void* data, void* stream) {
  int ordinal = 0;
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
  void* answer = &ordinal;
  LoadedDriver().call_cuPointerGetAttributes(1, &attribute, &answer,
                                             reinterpret_cast<CUdeviceptr>(data));
  // Memory that the driver does not know is refused when it is copied.
  const Context& context = Context::Of(std::max(ordinal, 0));
  const Context::Scope scope(context);
  return context.OrdinalOf(static_cast<CUstream>(stream));
}

std::shared_ptr<void> MarkCudaStream(const Device& device) {
  const Context& context = Context::Of(device.ordinal);
  const Context::Scope scope(context);
  return MarkCallersStream(context, static_cast<CUstream>(device.stream));
}

// The driver has no wait with a timeout.
void AwaitMark(const Device& marked, const WaitLimit& waiting) {
  constexpr std::chrono::microseconds kPollInterval(100);
  const Context& context = Context::Of(marked.ordinal);
  waiting.Until(0, [&](base::Time until) {
    const Context::Scope scope(context);
    for (; base::Clock::now() < until; std::this_thread::sleep_for(kPollInterval)) {
      const CUresult result =
          context.driver().call_cuEventQuery(static_cast<CUevent>(marked.mark.get()));
      if (result == CUDA_SUCCESS) return true;
      if (result != CUDA_ERROR_NOT_READY) throw context.Explain(result, "cuEventQuery");
    }
    return false;
  });
}

}  // namespace tensorferry::device
