#pragma once

#include <sys/socket.h>

#include <cstdint>

#include "base/fork.h"

namespace tensorferry::transport {

// Has a forked child close its copies of the TCP connections that ZeroMQ made at one address. They
// would otherwise stay open after this process has died, and hide its death from its peers.
class ForkCloser {
 public:
  enum class Side : std::uint8_t { kLocal, kRemote };

  // A wildcard address stands for every address with its port.
  ForkCloser(Side side, const sockaddr_storage& address);
  ~ForkCloser();
  ForkCloser(const ForkCloser&) = delete;
  ForkCloser& operator=(const ForkCloser&) = delete;

 private:
  static void CloseInherited();
  bool Matches(int fd) const;

  const Side side_;
  const sockaddr_storage address_;
  const base::ForkStamp fork_stamp_;
};

}  // namespace tensorferry::transport
