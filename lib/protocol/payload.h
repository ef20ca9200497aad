#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace tensorferry::memory {
struct Slot;
}  // namespace tensorferry::memory

namespace tensorferry::protocol {

enum class MemoryKind : std::uint8_t { kHeap, kArena, kSpill, kDevice };

// Whose memory it is.
enum class Origin : std::uint8_t {
  kScratch,  // A small block of ours, outside every limit on staging.
  kSlot,     // Room that this endpoint has reserved.
  kCaller,   // The caller's own tensors.
  kPeer,     // Lent by the sender.
};

// One run of bytes, and whatever keeps it from being reused.
struct Region {
  // Aligned and uninitialised.
  static Region OnHeap(std::uint64_t size);

  Region Part(std::uint64_t offset, std::uint64_t part_size) const {
    return {keep, data + offset, part_size, kind, origin, slot};
  }

  std::shared_ptr<void> keep;
  std::byte* data = nullptr;
  std::uint64_t size = 0;
  MemoryKind kind = MemoryKind::kHeap;
  Origin origin = Origin::kScratch;
  const memory::Slot* slot = nullptr;  // The slot that it lies in, if any. `keep` holds it.
};

// A message's bytes are its regions, end to end.
using Payload = std::span<const Region>;

// One payload that a channel has made available to one receiver. The protocol holds it until the
// receiver has the message, or has been given up.
class Offer {
 public:
  virtual ~Offer() = default;

  virtual std::string_view channel() const = 0;
  // Writes what the receiver's side of the channel needs to find the payload. It is called again
  // if the descriptor has to be resent.
  virtual void Describe(std::string& descriptor) const = 0;
  // While this is false the descriptor waits, and so do later ones to the same receiver.
  virtual bool ready() const { return true; }
  // The bytes, for whichever channel the receiver asks. Empty if they are not all staged yet, or
  // are no longer held.
  virtual Payload source() const = 0;
  // For a provisional offer: its first `size` bytes are now in place, and may travel. This one
  // method is called without the endpoint's lock, from any thread.
  virtual void OnStaged(std::uint64_t /*size*/) {}
};

}  // namespace tensorferry::protocol
