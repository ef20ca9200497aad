#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/fd.h"

namespace tensorferry::memory {

// Where staged bytes rest, best first.
enum class Tier : std::uint8_t { kArena, kSpill, kHeap };

// A nameless file, mapped whole and writable. It is unpinned and unmapped with its last reference,
// on whichever thread drops that; in a forked child its memory faults and nothing is undone.
class Segment {
 public:
  // Maps a segment that a peer passed, at the file's real size, and closes `file`. It faults
  // nothing in, so it is quick. Throws Corrupt for anything but a regular file with contents, and
  // Exhausted when the mapping is refused.
  static std::shared_ptr<Segment> Adopt(base::Fd file, std::uint64_t id, Tier tier);

  std::uint64_t id() const;  // Never 0, and never reused by its owner.
  Tier tier() const;
  std::byte* data() const;
  std::uint64_t size() const;
  int fd() const;  // Of our own segments only.
};

}  // namespace tensorferry::memory
