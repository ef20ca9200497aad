#include "endpoint/tensors/buffer_state.h"

#include <span>
#include <utility>

#include "base/fork.h"

namespace tensorferry::internal {

std::shared_ptr<BufferState> BufferState::Make(protocol::PeerId owner, DType dtype,
                                               std::vector<std::int64_t> shape,
                                               std::shared_ptr<memory::Slot> room) {
  auto state = std::make_shared<BufferState>();
  state->owner = owner;
  state->dtype = dtype;
  state->shape = std::move(shape);
  if (!room) return state;
  room->buffer = state;
  state->inheritable_.emplace(memory::Inheritable::Kind::kWritable, [place = room.get()] {
    return memory::ByteRanges{std::span(place->data, place->size)};
  });
  state->slot = std::move(room);
  return state;
}

// This sets the phase and then reads the count, and View does the reverse, so at least one of them
// sees the other.
bool BufferState::MarkSent() {
  Phase expected = Phase::kUnsent;
  if (!phase_.compare_exchange_strong(expected, Phase::kSentInPlace)) return false;
  if (writable_views_ > 0) phase_ = Phase::kSentByCopy;
  return true;
}

void BufferState::MarkUnsent() {
  const base::ForkGuard guard;
  phase_ = Phase::kUnsent;
  private_view_ = nullptr;
}

std::byte* BufferState::Data() {
  if (!slot) return nullptr;
  if (!CanLend()) return slot->data;
  if (const base::ForkGuard guard; private_view_ != nullptr)
    return private_view_->Translate(slot->data);
  const std::span bytes(slot->data, slot->size);
  auto made = std::make_unique<memory::PrivateView>(bytes, memory::ByteRanges{bytes}, nullptr);
  const base::ForkGuard guard;
  const memory::PrivateView* view = private_view_;
  if (view == nullptr) view = private_views_.emplace_back(std::move(made)).get();
  if (CanLend()) private_view_ = view;
  return view->Translate(slot->data);
}

// A read-only view of the slot itself is counted too, since the send that copies it may yet fail,
// and the next one would lend the slot.
HostView BufferState::View() {
  ++writable_views_;
  std::shared_ptr<BufferState> counted(
      this, [self = shared_from_this()](BufferState*) { --self->writable_views_; });
  std::byte* const data = Data();
  if (slot && data != slot->data) return {data, false, shared_from_this()};
  return {data, !sent(), std::move(counted)};
}

}  // namespace tensorferry::internal
