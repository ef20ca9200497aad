#include "endpoint/tensors/stager.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <unordered_set>
#include <utility>

#include "base/text.h"
#include "endpoint/access.h"
#include "protocol/limits.h"

namespace tensorferry::internal {

BufferClaim::BufferClaim(TensorList tensors) {
  for (const TensorRef& tensor : tensors) {
    if (!tensor.buffer) continue;
    if (tensor.buffer->MarkSent()) {
      buffers_.push_back(tensor.buffer);
    } else if (std::find(buffers_.begin(), buffers_.end(), tensor.buffer) == buffers_.end()) {
      Undo();
      throw InvalidArgument(fmt::format(
          "tensor {}: its buffer has been sent already, and now belongs to its receiver",
          base::Quote(tensor.name)));
    }
  }
}

void BufferClaim::Undo() {
  for (const auto& buffer : buffers_) buffer->MarkUnsent();
  buffers_.clear();
}

protocol::Region RegionOf(std::shared_ptr<memory::Slot> slot) {
  if (!slot) return {};
  using protocol::MemoryKind;
  const memory::Slot* const place = slot.get();
  constexpr std::array kKindByTier = {MemoryKind::kArena, MemoryKind::kSpill, MemoryKind::kHeap,
                                      MemoryKind::kDevice};
  const MemoryKind kind = kKindByTier[static_cast<std::size_t>(place->tier)];
  return {std::move(slot), place->data, place->size, kind, protocol::Origin::kSlot, place};
}

void MarkUse(const protocol::Region& payload, const memory::Slot::Use& use) {
  for (const protocol::Region& run : payload.runs()) run.slot->use = use;
}

memory::Tiers TiersFor(const channel::Route& route, std::uint64_t size) {
  return {.arena = route.MayStage(protocol::MemoryKind::kArena, size),
          .spill = route.MayStage(protocol::MemoryKind::kSpill, size),
          .heap = route.MayStage(protocol::MemoryKind::kHeap, size)};
}

Stager::Stager(const EndpointState& state, DuplexStaging& staging, io::TaskQueues& task_queues,
               const channel::Route& own_route)
    : state_(state),
      staging_(staging),
      copier_(task_queues, state.config.copy_threads),
      own_tiers_(TiersFor(own_route, protocol::kChunkBytes)) {}

protocol::Region Stager::FindInPlace(TensorList tensors, const protocol::Layout& layout) const {
  std::vector<protocol::Region> runs;
  std::unordered_set<const BufferState*> seen;
  std::uint64_t run_offset = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const protocol::Layout::Item item = layout[i];
    if (item.nbytes == 0 || item.is_tied) continue;
    const BufferState* const buffer = tensors[i].buffer.get();
    if (buffer == nullptr || buffer->owner != state_.self.instance || !buffer->slot ||
        !buffer->CanLend() || !device::View::Of(tensors[i]).IsDense()) {
      return {};
    }
    const memory::Slot& slot = *buffer->slot;
    if (runs.empty() || runs.back().slot != &slot) {
      // The receiver could write to one tensor of a Buffer that came twice, and so change another.
      if (!seen.insert(buffer).second) return {};
      if (!runs.empty() && runs.back().slot->tier != slot.tier) return {};
      if (!runs.empty()) runs.back().size = item.offset - run_offset;
      runs.push_back(RegionOf(buffer->slot));
      run_offset = item.offset;
    }
    const std::uint64_t within = item.offset - run_offset;
    if (within + item.nbytes > slot.size || tensors[i].data != slot.data + within) return {};
  }
  if (runs.empty()) return {};
  runs.back().size = layout.end() - run_offset;
  // Slots are as aligned as tensors, so each has room for the padding after it. That may cross the
  // network.
  static_assert(memory::kSlotAlignment == protocol::kTensorAlignment);
  for (const protocol::Region& run : runs) {
    if (run.size > run.slot->size)
      std::memset(run.data + run.slot->size, 0, run.size - run.slot->size);
  }
  return protocol::Region::Join(runs);
}

protocol::Region Stager::Reserve(const protocol::MessageHeader& header, memory::Request request) {
  request.bytes = header.layout.end();
  if (request.bytes == 0) return {};
  try {
    return RegionOf(staging_.ReserveOutgoing(request));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kExhausted && error.code() != ErrorCode::kTimeout) throw;
    Error(error.code(), fmt::format("cannot stage {}: {}", header.Describe(), error.what()))
        .Raise();
  }
}

protocol::Region Stager::TryReserveOnHeap(std::uint64_t bytes) try {
  return RegionOf(staging_.ReserveOnHeap(bytes));
} catch (const Exhausted&) {
  return {};
}

protocol::Region Stager::Stage(TensorList tensors, Packer& packer,
                               const protocol::MessageHeader& header, memory::Request request,
                               bool on_gpu) {
  protocol::Region room;
  if (const auto gpu = packer.gpu(); gpu && on_gpu && device_arena_.is_on())
    room = TryReserveOnGpu(*gpu, header.layout.end());
  if (room.size == 0) room = Reserve(header, request);
  if (room.size != 0) packer.Pack(tensors, room, {request.deadline, std::move(request.on_wait)});
  return room;
}

Buffer Stager::MakeEmpty(std::vector<std::int64_t> shape, DType dtype, base::Time deadline) {
  state_.RequirePhase();
  protocol::Layout layout(1);
  layout.Add("empty", dtype, shape);
  std::shared_ptr<memory::Slot> slot;
  if (layout.end() != 0) {
    slot = staging_.ReserveOutgoing(
        {layout.end(), own_tiers_, deadline, [&] { state_.RequirePhase(); }});
  }
  return Access::MakeBuffer(
      BufferState::Make(state_.self.instance, dtype, std::move(shape), std::move(slot)));
}

}  // namespace tensorferry::internal
