#pragma once

#include <cstdint>
#include <vector>

#include "io/fd.h"

// Each process that can read part of a segment holds a read lock on that part, so the others can
// tell which pages are safe to free once the segment's owner has gone. These are OFD locks: they
// belong to one open of the file, and end with its last descriptor and mapping.
namespace tensorferry::memory {

struct FileRange {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  friend auto operator<=>(const FileRange&, const FileRange&) = default;
};

// False if the file system has no such locks.
bool LockFile(int fd);
void UnlockRange(int fd, FileRange range);

// Opens the file of `fd` again, and locks all of it through the new descriptor. Empty if that
// fails, or if `fd` itself holds no lock, since other readers may then hold none either.
io::Fd ReopenAndLock(int fd);

// The parts of `range` that are not locked through any other open of the file.
std::vector<FileRange> UnlockedParts(int fd, FileRange range);

// Gives the pages back to the system. Where that is not supported, they go with the file.
void PunchHole(int fd, FileRange range);

}  // namespace tensorferry::memory
