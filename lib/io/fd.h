#pragma once

#include <cerrno>
#include <utility>

#include "base/fork.h"

namespace tensorferry::io {

// Owns a file descriptor, which a forked child closes.
class Fd {
 public:
  Fd() = default;
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), fork_stamp_(other.fork_stamp_) {}
  Fd& operator=(Fd&& other) noexcept;
  ~Fd() { Reset(); }

  // Takes what `open` returns, with no fork in between. If that is -1, errno is as `open` left it.
  template <typename Opener>
  static Fd Open(Opener&& open) {
    Fd owned;
    const base::ForkGuard guard;
    owned.fd_ = std::forward<Opener>(open)();
    if (owned.fd_ >= 0) guard.AddDescriptor(owned.fd_);
    return owned;
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  void Reset();
  // Gives up the descriptor without closing it.
  int Release();

 private:
  int fd_ = -1;
  base::ForkStamp fork_stamp_;
};

}  // namespace tensorferry::io
