#include "memory/directory.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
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

}  // namespace

Directory::Directory(const std::string& key, const std::string& path)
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
  device_ = file.st_dev;
  in_memory_ = system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC;
}

Directory::Space Directory::space() const {
  struct statfs system {};
  if (::statfs(path_.c_str(), &system) != 0) return {};
  if (system.f_blocks == 0) return {.size = kUnlimited, .free = kUnlimited};
  const auto unit = static_cast<std::uint64_t>(system.f_frsize);
  return {.size = std::min(system.f_blocks, kUnlimited / unit) * unit,
          .free = std::min(system.f_bavail, kUnlimited / unit) * unit};
}

base::Fd Directory::MakeFile() const {
  return base::Fd::Open([&] {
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
