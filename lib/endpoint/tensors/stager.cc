#include "endpoint/tensors/stager.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "endpoint/access.h"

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
  const MemoryKind kind = place->tier == memory::Tier::kArena   ? MemoryKind::kArena
                          : place->tier == memory::Tier::kSpill ? MemoryKind::kSpill
                                                                : MemoryKind::kHeap;
  return {std::move(slot), place->data, place->size, kind, protocol::Origin::kSlot, place};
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
  if (tensors.empty() || !tensors[0].buffer) return {};
  const BufferState& buffer = *tensors[0].buffer;
  if (buffer.owner != state_.self.instance || !buffer.slot || !buffer.CanLend() ||
      layout.end() == 0 || layout.end() > buffer.slot->size) {
    return {};
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].buffer.get() != &buffer ||
        tensors[i].data != buffer.slot->data + layout[i].offset ||
        !device::View::Of(tensors[i]).IsDense()) {
      return {};
    }
  }
  return RegionOf(buffer.slot).Part(0, layout.end());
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
                               const protocol::MessageHeader& header, memory::Request request) {
  protocol::Region room = Reserve(header, request);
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
