#include "endpoint/send/source.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "endpoint/tensors/packing.h"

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

std::shared_ptr<memory::Slot> SlotInPlace(const Engine& engine, TensorList tensors,
                                          const protocol::Layout& layout) {
  if (tensors.empty() || !tensors[0].buffer) return nullptr;
  const BufferState& buffer = *tensors[0].buffer;
  if (buffer.owner != engine.self().instance || !buffer.slot || !buffer.CanLend() ||
      layout.end() == 0 || layout.end() > buffer.slot->size) {
    return nullptr;
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].buffer.get() != &buffer ||
        tensors[i].data != buffer.slot->data + layout[i].offset ||
        !device::View::Of(tensors[i]).IsDense()) {
      return nullptr;
    }
  }
  return buffer.slot;
}

std::shared_ptr<memory::Slot> Stage(Engine& engine, TensorList tensors, Packer& packer,
                                    const protocol::MessageHeader& contents,
                                    memory::Request request) {
  request.bytes = contents.layout.end();
  if (request.bytes == 0) return nullptr;
  std::shared_ptr<memory::Slot> slot;
  try {
    slot = engine.duplex_staging().ReserveOutgoing(request);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kExhausted && error.code() != ErrorCode::kTimeout) throw;
    Error(error.code(), fmt::format("cannot stage {}: {}", contents.Describe(), error.what()))
        .Raise();
  }
  packer.Pack(tensors, PayloadOf(slot), {request.deadline, std::move(request.on_wait)});
  return slot;
}

memory::Tiers OwnTiers(const Engine& engine) { return Route{.paths = engine.own_paths()}.Tiers(); }

Buffer MakeEmpty(Engine& engine, std::vector<std::int64_t> shape, DType dtype,
                 base::Time deadline) {
  engine.RequirePhase();
  protocol::Layout layout(1);
  layout.Add("empty", dtype, shape);
  std::shared_ptr<memory::Slot> slot;
  if (layout.end() != 0) {
    slot = engine.duplex_staging().ReserveOutgoing(
        {layout.end(), OwnTiers(engine), deadline, [&] { engine.RequirePhase(); }});
  }
  return Access::MakeBuffer(
      BufferState::Make(engine.self().instance, dtype, std::move(shape), std::move(slot)));
}

Duration CheckedTtl(Duration ttl) {
  if (ttl <= Duration::zero()) {
    throw InvalidArgument(
        fmt::format("a ttl must be more than 0, and this is {}", base::FormatDuration(ttl)));
  }
  return ttl;
}

}  // namespace tensorferry::internal
