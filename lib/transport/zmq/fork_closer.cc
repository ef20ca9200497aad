#include "transport/zmq/fork_closer.h"

#include <dirent.h>
#include <netinet/in.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <mutex>
#include <vector>

namespace tensorferry::transport {
namespace {

// Changed under a ForkGuard, and never destroyed.
std::vector<const ForkCloser*>& ForkClosers() {
  static auto* const closers = new std::vector<const ForkCloser*>;
  return *closers;
}

bool Covers(const sockaddr_in& wanted, const sockaddr_in& found) {
  return wanted.sin_port == found.sin_port &&
         (wanted.sin_addr.s_addr == INADDR_ANY || wanted.sin_addr.s_addr == found.sin_addr.s_addr);
}

bool Covers(const sockaddr_in6& wanted, const sockaddr_in6& found) {
  return wanted.sin6_port == found.sin6_port &&
         (IN6_IS_ADDR_UNSPECIFIED(&wanted.sin6_addr) ||
          IN6_ARE_ADDR_EQUAL(&wanted.sin6_addr, &found.sin6_addr));
}

template <typename SocketAddress>
SocketAddress As(const sockaddr_storage& storage) {
  SocketAddress address{};
  std::memcpy(&address, &storage, sizeof address);
  return address;
}

bool IsTcpSocket(int fd) {
  int protocol = 0;
  socklen_t size = sizeof protocol;
  return ::getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &size) == 0 &&
         protocol == IPPROTO_TCP;
}

}  // namespace

ForkCloser::ForkCloser(Side side, const sockaddr_storage& address)
    : side_(side), address_(address) {
  static std::once_flag once;
  std::call_once(once, [] {
    ForkClosers();
    ::pthread_atfork(nullptr, nullptr, CloseInherited);
  });
  const base::ForkGuard guard;
  ForkClosers().push_back(this);
}

ForkCloser::~ForkCloser() {
  if (fork_stamp_.inherited()) return;
  const base::ForkGuard guard;
  std::erase(ForkClosers(), this);
}

// ZeroMQ opens and closes connections on its own thread, so no list of their descriptors could be
// right at the moment of a fork. The child finds them by their addresses.
void ForkCloser::CloseInherited() {
  DIR* descriptors = ForkClosers().empty() ? nullptr : ::opendir("/proc/self/fd");
  if (descriptors != nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the child has one thread.
    while (const dirent* entry = ::readdir(descriptors)) {
      int fd = -1;
      std::from_chars(entry->d_name, entry->d_name + std::strlen(entry->d_name), fd);
      const auto matches = [fd](const ForkCloser* closer) { return closer->Matches(fd); };
      if (IsTcpSocket(fd) && std::ranges::any_of(ForkClosers(), matches)) ::close(fd);
    }
    ::closedir(descriptors);
  }
  ForkClosers().clear();
}

bool ForkCloser::Matches(int fd) const {
  sockaddr_storage found{};
  socklen_t size = sizeof found;
  auto* const raw = reinterpret_cast<sockaddr*>(&found);
  const int result =
      side_ == Side::kLocal ? ::getsockname(fd, raw, &size) : ::getpeername(fd, raw, &size);
  if (result != 0 || found.ss_family != address_.ss_family) return false;
  return found.ss_family == AF_INET ? Covers(As<sockaddr_in>(address_), As<sockaddr_in>(found))
                                    : Covers(As<sockaddr_in6>(address_), As<sockaddr_in6>(found));
}

}  // namespace tensorferry::transport
