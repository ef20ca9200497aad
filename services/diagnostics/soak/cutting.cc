#include "diagnostics/soak/cutting.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "io/fd.h"

namespace tensorferry::diagnostics::soak {
namespace {

constexpr int kDescriptorsSearched = 256;
constexpr int kLeastQueuedBytes = 32 << 10;  // More than a descriptor takes.

bool IsBusyTcp(const io::Fd& socket) {
  int protocol = 0;
  socklen_t size = sizeof protocol;
  int unread = 0;
  int unsent = 0;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PROTOCOL, &protocol, &size) == 0 &&
         protocol == IPPROTO_TCP && ::ioctl(socket.get(), SIOCINQ, &unread) == 0 &&
         ::ioctl(socket.get(), SIOCOUTQ, &unsent) == 0 && unread + unsent >= kLeastQueuedBytes;
}

}  // namespace

bool CutBusyConnection(pid_t child) {
  const io::Fd process =
      io::Fd::Open([&] { return static_cast<int>(::syscall(SYS_pidfd_open, child, 0)); });
  for (int number = 0; process && number < kDescriptorsSearched; ++number) {
    const io::Fd socket = io::Fd::Open(
        [&] { return static_cast<int>(::syscall(SYS_pidfd_getfd, process.get(), number, 0)); });
    // To connect to nothing resets a connection, and drops what its buffers hold.
    const sockaddr nothing{.sa_family = AF_UNSPEC};
    if (socket && IsBusyTcp(socket)) return ::connect(socket.get(), &nothing, sizeof nothing) == 0;
  }
  return false;
}

}  // namespace tensorferry::diagnostics::soak
