#include "gateway/rpc/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <climits>
#include <memory>

#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"
#include "gateway/routing/discovery.h"

namespace tensorferry::gateway {
namespace {

constexpr rlim_t kKeptDescriptors = 64;
constexpr Duration kPauseAfterError = std::chrono::milliseconds(50);

void SetOption(int socket, int level, int option, int value) {
  ::setsockopt(socket, level, option, &value, sizeof value);
}

// A new descriptor gets the lowest free number, so a high one means that few are left.
bool IsAmongTheLast(int descriptor) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return std::cmp_greater_equal(descriptor,
                                limit.rlim_cur - std::min(kKeptDescriptors, limit.rlim_cur / 4));
}

}  // namespace

Listener::Listener(std::string_view protocol, const std::string& host, std::uint16_t port,
                   Duration silence)
    : port_(port), silence_(silence) {
  int error = 0;
  for (const std::string& address : LookUp(host)) {
    // Either wildcard means both IPv6 and IPv4, where the machine has both.
    const bool is_wildcard = address == "0.0.0.0" || address == "::";
    if (is_wildcard ? Listen("::") || Listen("0.0.0.0") : Listen(address)) continue;
    error = errno;
    if (error == EADDRINUSE) break;
  }
  if (!sockets_.empty() && error != EADDRINUSE) return;
  throw ConfigError(
      fmt::format("cannot serve {} at port {} of {}: {}", protocol, port, base::Quote(host),
                  error == EADDRINUSE ? "the port is taken" : base::FormatErrno(error)));
}

bool Listener::Listen(const std::string& numeric_host) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(numeric_host.c_str(), std::to_string(port_).c_str(), &hints, &found) != 0)
    return false;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  io::Fd socket = io::Fd::Open(
      [&] { return ::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  if (!socket) return false;
  SetOption(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (found->ai_family == AF_INET6) SetOption(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (::bind(socket.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      ::listen(socket.get(), INT_MAX) != 0)
    return false;
  sockaddr_in6 bound{};  // The port lies at the same place in both families.
  socklen_t size = sizeof bound;
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&bound), &size);
  port_ = ntohs(bound.sin6_port);
  sockets_.push_back(std::move(socket));
  return true;
}

void Listener::Start(std::function<void(int)> take) {
  thread_ = base::StartThread("tf-accept", [this, take = std::move(take)] { Run(take); });
}

void Listener::Stop() {
  is_stopping_ = true;
  for (const io::Fd& socket : sockets_) ::shutdown(socket.get(), SHUT_RDWR);
  if (thread_.joinable()) thread_.join();
  sockets_.clear();
}

void Listener::Run(const std::function<void(int)>& take) {
  std::vector<pollfd> watched;
  watched.reserve(sockets_.size());
  for (const io::Fd& socket : sockets_) watched.push_back({socket.get(), POLLIN, 0});
  const auto goes_on = [&](const pollfd& one) { return one.revents == 0 || Accept(one.fd, take); };
  do {
    ::poll(watched.data(), watched.size(), -1);
  } while (std::ranges::all_of(watched, goes_on) && !is_stopping_);
  if (is_stopping_) return;
  base::Log(LogLevel::kError, "port {} no longer listens, so /healthz fails", port_);
  has_failed_ = true;
}

bool Listener::Accept(int socket, const std::function<void(int)>& take) const {
  static base::RateLimit complaints(std::chrono::seconds(10));
  io::Fd connection = io::Fd::Open(
      [&] { return ::accept4(socket, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); });
  const int error = connection ? 0 : errno;
  if (error == EINVAL || error == EBADF || error == ENOTSOCK) return false;
  const bool lacks_room = error == EMFILE || error == ENFILE || error == ENOBUFS || error == ENOMEM;
  if (lacks_room || (connection && IsAmongTheLast(connection.get()))) {
    if (complaints.Allow())
      base::Log(
          LogLevel::kWarning,
          "turning connections away for want of file descriptors. Raise RLIMIT_NOFILE (ulimit -n)");
    if (lacks_room) std::this_thread::sleep_for(kPauseAfterError);
  } else if (connection) {
    SetOption(connection.get(), IPPROTO_TCP, TCP_NODELAY, 1);
    SetOption(
        connection.get(), IPPROTO_TCP, TCP_USER_TIMEOUT,
        static_cast<int>(std::min<std::int64_t>(silence_ / std::chrono::milliseconds(1), INT_MAX)));
    take(connection.Release());
  }
  return true;
}

}  // namespace tensorferry::gateway
