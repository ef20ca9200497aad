#include "memory/arena/segment_directory.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "base/text.h"
#include "memory/sizes.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {
namespace {

bool MayPass(int error) {
  return error == ENOSPC || error == EDQUOT || error == EMFILE || error == ENFILE;
}

int WriteZeros(int fd, std::uint64_t offset, std::uint64_t size) {
  const std::vector<char> zeros(std::min(size, kMiB));
  for (const std::uint64_t end = offset + size; offset < end;) {
    const ssize_t count = TEMP_FAILURE_RETRY(::pwrite(
        fd, zeros.data(), std::min(end - offset, zeros.size()), static_cast<off_t>(offset)));
    if (count <= 0) return count == 0 ? ENOSPC : errno;
    offset += static_cast<std::uint64_t>(count);
  }
  // Network file systems find out that they are full only now.
  return ::fdatasync(fd) == 0 ? 0 : errno;
}

// On such a file system every write takes new blocks, whatever has been reserved.
bool IsCopyOnWrite(const struct statfs& system, const io::Fd& file) {
  constexpr std::uint32_t kZfs = 0x2fc12fc1;
  constexpr std::uint32_t kBcachefs = 0xca451a4e;
  constexpr std::array<std::uint32_t, 4> kTypes = {BTRFS_SUPER_MAGIC, NILFS_SUPER_MAGIC, kZfs,
                                                   kBcachefs};
  if (std::ranges::count(kTypes, static_cast<std::uint32_t>(system.f_type)) > 0) return true;
  if (system.f_type != OVERLAYFS_SUPER_MAGIC || !file) return false;
  // An overlay, such as a container's root, hides the type beneath it. Only btrfs and bcachefs keep
  // this flag, and ZFS accepts a reservation without giving the file any blocks.
  int flags = 0;
  if (::ioctl(file.get(), FS_IOC_GETFLAGS, &flags) == 0) {
    flags |= FS_NOCOW_FL;
    if (::ioctl(file.get(), FS_IOC_SETFLAGS, &flags) == 0 &&
        ::ioctl(file.get(), FS_IOC_GETFLAGS, &flags) == 0 && (flags & FS_NOCOW_FL) != 0) {
      return true;
    }
  }
  constexpr off_t kProbeBytes = 64 * kKiB;
  struct stat info {};
  return ::fallocate(file.get(), 0, 0, kProbeBytes) == 0 && ::fstat(file.get(), &info) == 0 &&
         info.st_blocks * S_BLKSIZE < kProbeBytes;
}

}  // namespace

SegmentDirectory::SegmentDirectory(const std::string& key, const std::string& path)
    : description_(key + " " + base::Quote(path)) {
  std::error_code ignored;
  path_ = std::filesystem::absolute(path, ignored);
  struct stat file {};
  struct statfs system {};
  if (::stat(path_.c_str(), &file) != 0 || ::statfs(path_.c_str(), &system) != 0 ||
      (!MakeFile() && !MayPass(errno))) {
    const int error = errno;
    throw ConfigError(
        fmt::format("cannot make files in {}: {}. Set {} to a directory that user {} can write to",
                    description_, base::FormatErrno(error), key, ::geteuid()));
  }
  if (IsCopyOnWrite(system, MakeFile())) {
    throw ConfigError(fmt::format(
        "{} is on a copy-on-write file system, such as btrfs or ZFS, where a full disk would kill "
        "this process with SIGBUS. Set {} to a directory on ext4, XFS or tmpfs",
        description_, key));
  }
  device_ = file.st_dev;
  in_memory_ = system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC;
}

SegmentDirectory::Space SegmentDirectory::space() const {
  struct statfs system {};
  if (::statfs(path_.c_str(), &system) != 0) return {};
  if (system.f_blocks == 0) return {.size = kUnlimited, .free = kUnlimited};
  const auto unit = static_cast<std::uint64_t>(system.f_frsize);
  return {.size = std::min(system.f_blocks, kUnlimited / unit) * unit,
          .free = std::min(system.f_bavail, kUnlimited / unit) * unit};
}

io::Fd SegmentDirectory::MakeFile() const {
  return io::Fd::Open([&] {
    int fd = ::open(path_.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (fd >= 0 || (errno != EOPNOTSUPP && errno != EISDIR)) return fd;
    std::string name = path_ + "/.tensorferry-XXXXXX";
    fd = ::mkostemp(name.data(), O_CLOEXEC);
    if (fd >= 0) ::unlink(name.c_str());
    return fd;
  });
}

int ReserveBlocks(int fd, std::uint64_t offset, std::uint64_t size) {
  if (TEMP_FAILURE_RETRY(
          ::fallocate(fd, 0, static_cast<off_t>(offset), static_cast<off_t>(size))) == 0) {
    return 0;
  }
  return errno == EOPNOTSUPP || errno == ENOSYS ? WriteZeros(fd, offset, size) : errno;
}

}  // namespace tensorferry::memory
