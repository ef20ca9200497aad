#include "io/fd.h"

#include <unistd.h>

namespace tensorferry::io {

Fd& Fd::operator=(Fd&& other) noexcept {
  if (this != &other) {
    Reset();
    fd_ = std::exchange(other.fd_, -1);
    fork_stamp_ = other.fork_stamp_;
  }
  return *this;
}

int Fd::Release() {
  if (fd_ >= 0 && !fork_stamp_.inherited()) base::ForkGuard().RemoveDescriptor(fd_);
  return std::exchange(fd_, -1);
}

void Fd::Reset() {
  const int fd = std::exchange(fd_, -1);
  if (fd < 0 || fork_stamp_.inherited()) return;
  const int error = errno;
  {
    const base::ForkGuard guard;
    guard.RemoveDescriptor(fd);
    ::close(fd);
  }
  errno = error;
}

}  // namespace tensorferry::io
