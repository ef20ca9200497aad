#include "base/fd.h"

#include <unistd.h>

namespace tensorferry::base {

Fd& Fd::operator=(Fd&& other) noexcept {
  if (this != &other) {
    Reset();
    fd_ = std::exchange(other.fd_, -1);
    birthplace_ = other.birthplace_;
  }
  return *this;
}

int Fd::Release() {
  if (fd_ >= 0 && !birthplace_.inherited()) ForkGuard().RemoveDescriptor(fd_);
  return std::exchange(fd_, -1);
}

void Fd::Reset() {
  const int fd = std::exchange(fd_, -1);
  if (fd < 0 || birthplace_.inherited()) return;
  const int error = errno;
  {
    const ForkGuard guard;
    guard.RemoveDescriptor(fd);
    ::close(fd);
  }
  errno = error;
}

}  // namespace tensorferry::base
