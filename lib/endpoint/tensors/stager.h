#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "channel/route.h"
#include "device/device_arena.h"
#include "endpoint/endpoint_state.h"
#include "endpoint/tensors/buffer_state.h"
#include "endpoint/tensors/duplex_staging.h"
#include "endpoint/tensors/packing.h"

namespace tensorferry::internal {

// Marks a message's Buffers as sent, and unmarks them if it is not sent after all.
class BufferClaim {
 public:
  // Throws InvalidArgument for one that has been sent before.
  explicit BufferClaim(TensorList tensors);
  BufferClaim(BufferClaim&&) = default;
  BufferClaim& operator=(BufferClaim&&) = delete;
  ~BufferClaim() { Undo(); }

  void Keep() { buffers_.clear(); }
  void Undo();

 private:
  std::vector<std::shared_ptr<BufferState>> buffers_;
};

// All of a slot. A null one gives an empty region.
protocol::Region RegionOf(std::shared_ptr<memory::Slot> slot);

// Notes what its slots are for. It needs the endpoint's lock.
void MarkUse(const protocol::Region& payload, const memory::Slot::Use& use);

// Where a payload of `size` bytes may be staged for the peer of that route.
memory::Tiers TiersFor(const channel::Route& route, std::uint64_t size);

// Puts callers' tensors into slots. Call it without the endpoint's lock.
class Stager {
 public:
  Stager(const EndpointState& state, DuplexStaging& staging, io::TaskQueues& task_queues,
         const channel::Route& own_route);

  // Make it on the caller's thread. `header` must outlive it.
  Packer NewPacker(TensorList tensors, const protocol::MessageHeader& header) {
    return {tensors, header, copier_};
  }

  // The slots that already hold the whole message, if its tensors lie in Buffers of this endpoint,
  // in one kind of memory, and no writable view of them is left. Each Buffer's tensors must follow
  // one another from its start, as the layout has them. Otherwise an empty region. The Buffers must
  // be claimed.
  protocol::Region FindInPlace(TensorList tensors, const protocol::Layout& layout) const;
  // Room for the message's payload. Empty if that has no bytes.
  protocol::Region Reserve(const protocol::MessageHeader& header, memory::Request request);
  // Empty if the heap has no room now. This one may be called with the lock.
  protocol::Region TryReserveOnHeap(std::uint64_t bytes);
  // Empty if the device arena has no room now.
  protocol::Region TryReserveOnGpu(int ordinal, std::uint64_t bytes) {
    return RegionOf(device_arena_.TryReserve(ordinal, bytes));
  }
  // Reserves room and copies the tensors into it. Empty if they have no bytes. With `on_gpu`, the
  // device arena comes first, if the tensors suit it.
  protocol::Region Stage(TensorList tensors, Packer& packer, const protocol::MessageHeader& header,
                         memory::Request request, bool on_gpu = false);
  Buffer MakeEmpty(std::vector<std::int64_t> shape, DType dtype, base::Time deadline);

  device::DeviceArena& device_arena() { return device_arena_; }
  ParallelCopier& copier() { return copier_; }
  bool gives_room_in_order() const { return staging_.gives_room_in_order(); }
  // Where bytes may rest before it is known who will read them.
  const memory::Tiers& own_tiers() const { return own_tiers_; }

 private:
  const EndpointState& state_;
  DuplexStaging& staging_;
  ParallelCopier copier_;
  device::DeviceArena device_arena_{state_.config.cuda_arena};
  const memory::Tiers own_tiers_;
};

}  // namespace tensorferry::internal
