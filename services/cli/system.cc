#include "cli/system.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::cli {

void Require(bool succeeded, std::string_view action, std::string_view path) {
  if (succeeded) return;
  const int error = errno;
  const std::string message =
      fmt::format("cannot {}{}: {}", action, path.empty() ? "" : " " + base::Quote(path),
                  base::FormatErrno(error));
  if (error == ENOSPC || error == EDQUOT || error == ENOMEM) throw Exhausted(message);
  throw InvalidArgument(message);
}

io::Fd OpenFile(const std::string& path, int flags) {
  io::Fd fd = io::Fd::Open([&] { return ::open(path.c_str(), flags | O_CLOEXEC, 0666); });
  Require(static_cast<bool>(fd), "open", path);
  return fd;
}

void WriteAll(const io::Fd& fd, std::span<const std::byte> bytes, std::string_view path) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(fd.get(), bytes.data(), bytes.size());
    Require(written >= 0 || errno == EINTR, "write", path);
    if (written > 0) bytes = bytes.subspan(static_cast<std::size_t>(written));
  }
}

Mapping::Mapping(const io::Fd& fd, std::size_t size, int protection, std::string_view path) {
  if (size == 0) return;
  void* start = ::mmap(nullptr, size, protection, MAP_SHARED, fd.get(), 0);
  Require(start != MAP_FAILED, "map", path);
  bytes_ = {static_cast<std::byte*>(start), size};
}

Mapping::~Mapping() {
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

}  // namespace tensorferry::cli
