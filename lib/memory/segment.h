#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "base/fd.h"

namespace tensorferry::memory {

// Where staged bytes rest, best first.
enum class Tier : std::uint8_t { kArena, kSpill, kHeap };

// A nameless file, mapped whole and writable. Any thread may drop the last reference and is not
// held up by it: a background thread unpins and unmaps. In a forked child its memory faults and
// nothing is undone.
class Segment {
 public:
  // Maps a segment that a peer passed, at the file's real size, and closes `file`. It faults
  // nothing in, so it is quick. Throws Corrupt for anything but a regular file with contents, and
  // Exhausted when the mapping is refused.
  static std::shared_ptr<Segment> Adopt(base::Fd file, std::uint64_t id, Tier tier);

  // Maps `size` bytes of a new file of ours, which the caller is yet to give its blocks. Throws
  // Exhausted when the mapping is refused.
  static std::shared_ptr<Segment> Own(base::Fd file, std::uint64_t size, Tier tier);

  // Waits until the segments dropped so far are unmapped.
  static void AwaitDropped();

  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  std::uint64_t id() const { return id_; }  // Never 0, and never reused by its owner.
  Tier tier() const { return tier_; }
  std::byte* data() const { return data_; }  // Never registered with a device.
  std::uint64_t size() const { return size_; }
  int fd() const;  // Of our own segments only.

  // Each faults the segment in and, if `budget` allows, pins it.
  void PinOwn(std::uint64_t budget, const std::atomic<bool>& abandon);
  void PinPeersInBackground(std::uint64_t budget);

  // Unpins a segment of ours and frees its pages, even those that a stopped peer still maps. Only
  // for one that nobody will read again.
  void Discard();

 private:
  struct Resources;

  Segment(base::Fd file, std::uint64_t id, std::uint64_t size, Tier tier);

  std::uint64_t id_;
  std::uint64_t size_;
  Tier tier_;
  std::byte* data_ = nullptr;
  std::shared_ptr<Resources> resources_;
  base::Birthplace birthplace_;
};

}  // namespace tensorferry::memory
