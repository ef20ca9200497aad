#include "memory/arena/range_locks.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <optional>
#include <string>

namespace tensorferry::memory {
namespace {

// To fcntl, a length of 0 means no end.
constexpr FileRange kWholeFile;

struct flock LockOf(int type, FileRange range) {
  struct flock lock {};
  lock.l_type = static_cast<decltype(lock.l_type)>(type);
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(range.begin);
  lock.l_len = static_cast<off_t>(range.end - range.begin);
  return lock;
}

// One of the other locks that overlap `range`, cut to it. After an error, all of it counts as
// locked.
std::optional<FileRange> FindOtherLock(int fd, FileRange range) {
  struct flock lock = LockOf(F_WRLCK, range);
  if (::fcntl(fd, F_OFD_GETLK, &lock) != 0) return range;
  if (lock.l_type == F_UNLCK) return std::nullopt;
  const auto begin = static_cast<std::uint64_t>(lock.l_start);
  const std::uint64_t end =
      lock.l_len == 0 ? range.end : begin + static_cast<std::uint64_t>(lock.l_len);
  return FileRange{std::max(begin, range.begin), std::min(end, range.end)};
}

}  // namespace

bool LockFile(int fd) {
  struct flock lock = LockOf(F_RDLCK, kWholeFile);
  return ::fcntl(fd, F_OFD_SETLK, &lock) == 0;
}

void UnlockRange(int fd, FileRange range) {
  struct flock lock = LockOf(F_UNLCK, range);
  ::fcntl(fd, F_OFD_SETLK, &lock);
}

io::Fd ReopenAndLock(int fd) {
  const std::string path = fmt::format("/proc/self/fd/{}", fd);
  io::Fd file = io::Fd::Open([&] { return ::open(path.c_str(), O_RDWR | O_CLOEXEC); });
  if (!file || !FindOtherLock(file.get(), kWholeFile) || !LockFile(file.get())) return {};
  return file;
}

std::vector<FileRange> UnlockedParts(int fd, FileRange range) {
  std::vector<FileRange> parts;
  for (std::vector<FileRange> pending = {range}; !pending.empty();) {
    const FileRange part = pending.back();
    pending.pop_back();
    if (part.begin >= part.end) continue;
    if (const auto locked = FindOtherLock(fd, part)) {
      pending.push_back({locked->end, part.end});
      pending.push_back({part.begin, locked->begin});
    } else {
      parts.push_back(part);
    }
  }
  return parts;
}

void PunchHole(int fd, FileRange range) {
  TEMP_FAILURE_RETRY(::fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                 static_cast<off_t>(range.begin),
                                 static_cast<off_t>(range.end - range.begin)));
}

}  // namespace tensorferry::memory
