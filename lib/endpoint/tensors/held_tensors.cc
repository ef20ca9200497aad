#include "endpoint/tensors/held_tensors.h"

#include <algorithm>
#include <utility>

#include "device/device_segment.h"
#include "endpoint/access.h"
#include "endpoint/engine.h"

namespace tensorferry::internal {
namespace {

// A send copies so few bytes into its descriptor anyway.
constexpr std::uint64_t kHeldOnHeapBytes = 16 * kKiB;

std::shared_ptr<BufferState> UnsentBuffer(protocol::PeerId owner,
                                          std::shared_ptr<memory::Slot> slot) {
  auto buffer = std::make_shared<BufferState>();
  buffer->owner = owner;
  buffer->slot = std::move(slot);
  return buffer;
}

}  // namespace

HeldTensors::HeldTensors(const Endpoint& endpoint, TensorList tensors, Duration timeout,
                         std::function<void()> on_wait) {
  Engine& engine = *Access::EngineOf(endpoint);
  SendContext& context = engine.sending();
  const auto header = Describe(tensors, "", "", "");
  const protocol::Layout& layout = header->layout;
  Packer packer = context.stager.NewPacker(tensors, *header);
  BufferClaim claim(tensors);
  const bool is_in_place = context.stager.FindInPlace(tensors, layout).size != 0;
  const base::Time deadline = context.state.Deadline(timeout);
  protocol::Region copy;
  std::shared_ptr<BufferState> buffer;
  std::optional<Device> gpu;
  if (!is_in_place && layout.end() <= kHeldOnHeapBytes) {
    copy = protocol::Region::OnHeap(layout.end());
    if (copy.size != 0) packer.Pack(tensors, copy, {deadline, std::move(on_wait)});
  } else if (!is_in_place) {
    copy = engine.Counted([&] {
      return context.stager.Stage(
          tensors, packer, *header,
          {.tiers = context.stager.own_tiers(), .deadline = deadline, .on_wait = on_wait},
          !context.state.config.checksum);
    });
    if (copy.kind == protocol::MemoryKind::kDevice) {
      gpu = device::IdleStream(packer.gpu().value());
    } else {
      buffer =
          UnsentBuffer(engine.self().instance, {copy.keep, const_cast<memory::Slot*>(copy.slot)});
    }
  }
  tensors_.reserve(layout.size());
  for (std::size_t i = 0; i < layout.size(); ++i) {
    const protocol::Layout::Item item = layout[i];
    TensorRef& held =
        tensors_.emplace_back(TensorRef{.name = std::string(item.name),
                                        .dtype = item.dtype,
                                        .shape = {item.shape.begin(), item.shape.end()}});
    if (item.nbytes == 0) continue;
    held.data = is_in_place ? tensors[i].data : copy.data + item.offset;
    held.buffer = is_in_place ? tensors[i].buffer : buffer;
    held.owner = copy.keep;
    held.device = gpu;
  }
  nbytes_ = layout.tensor_bytes();
  claim.Keep();
}

void HeldTensors::Share() const {
  for (const TensorRef& tensor : tensors_) {
    if (tensor.buffer) tensor.buffer->slot->has_many_readers = true;
  }
}

bool HeldTensors::contains(std::string_view name) const {
  return std::ranges::count(tensors_, name, &TensorRef::name) > 0;
}

// A Buffer can be sent once, so each send gets new ones around the same slots.
std::vector<TensorRef> HeldTensors::Refs() const {
  std::vector<TensorRef> refs = tensors_;
  const BufferState* last = nullptr;
  std::shared_ptr<BufferState> fresh;
  for (TensorRef& ref : refs) {
    if (!ref.buffer) continue;
    if (std::exchange(last, ref.buffer.get()) != ref.buffer.get())
      fresh = UnsentBuffer(ref.buffer->owner, ref.buffer->slot);
    ref.buffer = fresh;
  }
  return refs;
}

}  // namespace tensorferry::internal
