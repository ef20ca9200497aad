#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <span>

#include "io/fd.h"
#include "memory/arena/range_locks.h"
#include "memory/pinning/registrar.h"

namespace tensorferry::memory {

// Where staged bytes are stored: on the host, best first, or in a device::DeviceArena.
enum class Tier : std::uint8_t { kArena, kSpill, kHeap, kDevice };

// A nameless file, mapped whole and writable. Any thread may drop the last reference and is not
// held up by it: a background thread unpins and unmaps. In a forked child its memory faults and
// nothing is undone.
class Segment {
 public:
  // Marks a part that this process can still read, which is kept after Abandon. It keeps the
  // segment alive.
  class Hold {
   public:
    Hold(std::shared_ptr<Segment> segment, std::uint64_t offset, std::uint64_t size);
    ~Hold();
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;

   private:
    std::shared_ptr<Segment> segment_;
    std::list<FileRange>::iterator range_;
  };

  // Maps a segment that a peer passed, at the file's real size. It faults nothing in, so it is
  // quick. Throws Corrupt for anything but a regular file with contents, and Exhausted when the
  // mapping is refused.
  static std::shared_ptr<Segment> Adopt(io::Fd file, std::uint64_t id, Tier tier);

  // Maps `size` bytes of a new file of ours, whose blocks the caller must then reserve. Throws
  // Exhausted when the mapping is refused.
  static std::shared_ptr<Segment> Own(io::Fd file, std::uint64_t size, Tier tier);

  // Waits until the segments dropped so far are unmapped.
  static void AwaitDropped();

  // The segment of this process that is mapped at `address`, or null. The caller must hold whatever
  // lies there.
  static const Segment* Containing(const std::byte* address);

  // The bytes of abandoned segments that this process keeps from being freed.
  static std::uint64_t RetainedBytes();

  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  std::uint64_t id() const { return id_; }  // Never 0, and never reused by its owner.
  Tier tier() const { return tier_; }
  std::byte* data() const { return data_; }  // Never registered with a device.
  std::uint64_t size() const { return size_; }
  int fd() const;  // -1 for a peer's segment that came when descriptors were scarce.

  // A descriptor of our segment for one peer, with a lock that protects what the peer may read. If
  // it is empty, pass fd() instead.
  io::Fd OpenForPeer();

  // Each faults the segment in, and pins it as soon as `budget` allows.
  void PinOwn(std::uint64_t budget, const OnPinned& on_pinned, const std::atomic<bool>& abandon);
  void PinPeersInBackground(std::uint64_t budget);
  // Waits for the latter, or does its work on this thread.
  void FinishPinning() const;

  // Unpins a segment of ours and frees its pages, even those that a stopped peer still maps. Only
  // for one that nobody will read again.
  void Discard();

  // Says that no Hold will be added, because the owner or this endpoint has gone. In the background
  // the segment is then unpinned, and its pages are freed as soon as no process holds them.
  void Abandon();

 private:
  struct Resources;

  Segment(io::Fd file, std::uint64_t id, std::uint64_t size, Tier tier);

  std::uint64_t id_;
  std::uint64_t size_;
  Tier tier_;
  std::byte* data_ = nullptr;
  std::shared_ptr<Resources> resources_;
  base::ForkStamp fork_stamp_;
};

}  // namespace tensorferry::memory
