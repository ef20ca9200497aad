#pragma once

#include <sys/eventfd.h>

#include "io/fd.h"
#include "tensorferry/error.h"

namespace tensorferry::python {

// A descriptor that is readable from Signal until Clear.
class EventFd {
 public:
  int fileno() const {
    if (!fd_) throw Exhausted("cannot make an eventfd: the process is out of descriptors");
    return fd_.get();
  }
  void Signal() const { ::eventfd_write(fd_.get(), 1); }
  void Clear() const {
    eventfd_t count = 0;
    ::eventfd_read(fd_.get(), &count);
  }

 private:
  io::Fd fd_ = io::Fd::Open([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
};

}  // namespace tensorferry::python
