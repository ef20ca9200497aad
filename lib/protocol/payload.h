#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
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

struct Region;
struct JoinedRuns;

// A message's bytes are its regions, end to end.
using Payload = std::span<const Region>;

// One run of bytes, and whatever keeps it from being reused. Or several runs that count as one, for
// a message of several Buffers: that has no `data`, so use At and RunFrom.
struct Region {
  // Aligned and uninitialised.
  static Region OnHeap(std::uint64_t size);

  // They must be single runs, of one kind and origin, but for any that are the caller's.
  static Region Join(Payload runs);

  Payload runs() const;
  std::size_t RunIndex(std::uint64_t offset) const;
  std::byte* At(std::uint64_t offset) const {
    return joined == nullptr ? data + offset : RunFrom(offset, 0).data;
  }
  // As much of those bytes as is adjacent in memory.
  Region RunFrom(std::uint64_t offset, std::uint64_t most) const;
  // Those bytes as one run, which is a copy if they are not adjacent.
  Region Contiguous(std::uint64_t offset, std::uint64_t count) const;
  // Only for a single run.
  Region Part(std::uint64_t offset, std::uint64_t part_size) const {
    return {keep, data + offset, part_size, kind, origin, slot};
  }

  std::shared_ptr<void> keep;
  std::byte* data = nullptr;
  std::uint64_t size = 0;
  MemoryKind kind = MemoryKind::kHeap;
  Origin origin = Origin::kScratch;
  const memory::Slot* slot = nullptr;  // The slot that it lies in, if any. `keep` holds it.
  const JoinedRuns* joined = nullptr;  // `keep` holds it.
};

// Uninitialised memory, and the first place in it that suits a tensor. Aligning by hand is several
// times as fast as glibc's aligned allocation.
std::shared_ptr<void> NewBlock(std::size_t bytes);
std::byte* AlignedStart(void* block);

// One payload that a channel has made available to one receiver. The protocol holds it until the
// receiver has the message, or has been given up.
class Offer {
 public:
  virtual ~Offer() = default;

  virtual std::string_view channel() const = 0;
  // What the receiver's side of the channel needs to find the payload. It lives as long as the
  // offer.
  virtual std::string_view descriptor() const = 0;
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
