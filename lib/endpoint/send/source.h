#pragma once

#include <memory>
#include <vector>

#include "endpoint/access.h"
#include "endpoint/engine.h"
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

// The slot that already holds the whole message, if its tensors lie in one Buffer of this endpoint
// just as the layout has them, and no writable view of it is left. The Buffer must be claimed.
std::shared_ptr<memory::Slot> SlotInPlace(const Engine& engine, TensorList tensors,
                                          const protocol::Layout& layout);

// Reserves room and copies the tensors into it, with no section. Null if they have no bytes.
std::shared_ptr<memory::Slot> Stage(Engine& engine, TensorList tensors, Packer& packer,
                                    const protocol::MessageHeader& contents,
                                    memory::Request request);

Buffer MakeEmpty(Engine& engine, std::vector<std::int64_t> shape, DType dtype, base::Time deadline);

// Where bytes may rest before it is known who will read them.
memory::Tiers OwnTiers(const Engine& engine);

// Throws InvalidArgument unless it is more than 0.
Duration CheckedTtl(Duration ttl);

}  // namespace tensorferry::internal
