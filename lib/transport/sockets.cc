#include "transport/sockets.h"

#include <fmt/core.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <set>

#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::transport {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

AddressList Lookup(const std::string& host, const std::string& port, int flags) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (::getaddrinfo(host.c_str(), port.c_str(), &hints, &list) != 0) list = nullptr;
  return {list, &::freeaddrinfo};
}

io::Fd NewSocket(int family, int type) {
  return io::Fd::Open([&] { return ::socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

sockaddr_un UnixAddress(const io::RunDir& run_dir, const std::string& file) {
  sockaddr_un address{.sun_family = AF_UNIX};
  run_dir.SocketPath(file).copy(address.sun_path, sizeof address.sun_path - 1);
  return address;
}

bool IsLoopback(const std::string& numeric) {
  return numeric.starts_with("127.") || numeric == "::1" || numeric.starts_with("::ffff:127.");
}

Address ParseSetting(const char* key, const std::string& text) {
  try {
    Address address = Address::ParseTcp(text);
    if (!address.key.empty()) throw InvalidArgument("leave out ?key=, which comes from curve.key");
    return address;
  } catch (const InvalidArgument& error) {
    throw ConfigError(fmt::format("{}: {}", key, error.what()));
  }
}

std::uint16_t BoundPort(const io::Fd& socket) {
  sockaddr_in6 address{};  // The port is in the same place for IPv4.
  socklen_t size = sizeof address;
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

std::string HostName() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Empty on failure.
std::string NumericHost(const sockaddr& address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  ::getnameinfo(&address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

// The addresses of this machine that another one could dial, on interfaces that have `flag`.
std::set<std::string> OutwardHosts(int family, unsigned flag) {
  std::set<std::string> hosts;
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return hosts;
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> list(first, &::freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family ||
        (entry->ifa_flags & (flag | IFF_LOOPBACK)) != flag) {
      continue;
    }
    std::string host = NumericHost(*entry->ifa_addr);
    const bool is_link_local = host.starts_with("169.254.") || host.starts_with("fe80:");
    if (!host.empty() && !is_link_local) hosts.insert(std::move(host));
  }
  return hosts;
}

// What to tell peers when listening on every address. Other nodes often cannot resolve a host name,
// so it is used only where the machine has several addresses to choose from, or none.
std::string WildcardHost(int family) {
  // An interface that has just been set up can take a second to show as running.
  for (const unsigned flag : {IFF_RUNNING, IFF_UP}) {
    std::set<std::string> hosts = OutwardHosts(family, flag);
    if (hosts.empty() && family == AF_INET6) hosts = OutwardHosts(AF_INET, flag);
    if (!hosts.empty()) return hosts.size() == 1 ? *hosts.begin() : HostName();
  }
  return HostName();
}

bool IsWildcard(const std::string& numeric) { return numeric == "0.0.0.0" || numeric == "::"; }

// Its address is the one bound. `key` and `text` are the setting, for errors.
TcpListener Bind(const char* key, const std::string& text, const Address& wanted,
                 const Config& config) {
  const std::string quoted = base::Quote(text);
  if (!wanted.port)
    throw ConfigError(fmt::format("{}: {} needs a port; 0 picks a free one", key, quoted));
  const auto hosts = Resolve(wanted.host == "*" ? "0.0.0.0" : wanted.host, false);
  if (hosts.empty())
    throw ConfigError(fmt::format("{}: the host of {} does not resolve", key, quoted));
  const std::string& host = hosts.front();
  if (!IsLoopback(host) && config.curve_key.empty() && !config.insecure) {
    throw ConfigError(fmt::format(
        "{}: {} is open to other machines. Set curve.key and curve.allow (see `tensorferry "
        "keygen`), or insecure: true if the network admits only trusted peers",
        key, quoted));
  }

  const AddressList place = Lookup(host, std::to_string(*wanted.port), AI_NUMERICHOST);
  TcpListener listener{.socket = place ? NewSocket(place->ai_family, SOCK_STREAM) : io::Fd()};
  const int fd = listener.socket.get();
  const int on = 1;
  if (fd < 0 || ::setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::bind(fd, place->ai_addr, place->ai_addrlen) != 0 || ::listen(fd, SOMAXCONN) != 0) {
    const int error = errno;
    throw ConfigError(fmt::format("{}: cannot bind {}: {}", key, quoted, base::FormatErrno(error)));
  }
  listener.advertised = {.host = host, .port = BoundPort(listener.socket)};
  return listener;
}

}  // namespace

io::Fd ListenUnix(const io::RunDir& run_dir, const std::string& file, int type) {
  io::Fd socket = NewSocket(AF_UNIX, type);
  const sockaddr_un address = UnixAddress(run_dir, file);
  if (!socket ||
      ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    const int error = errno;
    throw ConfigError(fmt::format("cannot make a socket in run_dir {}: {}",
                                  base::Quote(run_dir.path()), base::FormatErrno(error)));
  }
  // Connecting takes the right to write, which the umask may have removed.
  ::fchmodat(run_dir.fd(), file.c_str(), S_IRUSR | S_IWUSR, 0);
  return socket;
}

io::Fd ConnectUnix(const io::RunDir& run_dir, const std::string& file) {
  io::Fd socket = NewSocket(AF_UNIX, SOCK_SEQPACKET);
  const sockaddr_un address = UnixAddress(run_dir, file);
  if (socket &&
      ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    socket.Reset();
  }
  return socket;
}

bool IsOwnUser(const io::Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

sockaddr_storage BoundAddress(const io::Fd& socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return address;
}

sockaddr_storage NumericAddress(const Address& address) {
  sockaddr_storage numeric{};
  const AddressList list = Lookup(address.host, std::to_string(*address.port), AI_NUMERICHOST);
  if (list) std::memcpy(&numeric, list->ai_addr, list->ai_addrlen);
  return numeric;
}

std::vector<std::string> Resolve(const std::string& host, bool numeric_only) {
  std::vector<std::string> found;
  const AddressList list = Lookup(host, "0", numeric_only ? AI_NUMERICHOST : 0);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
      if (entry->ai_family != family) continue;
      std::string text = NumericHost(*entry->ai_addr);
      if (!text.empty() && std::ranges::count(found, text) == 0) found.push_back(std::move(text));
    }
  }
  return found;
}

TcpListener ListenTcp(const Config& config) {
  if (config.listen.empty()) return {};
  const Address wanted = ParseSetting("listen", config.listen);
  TcpListener listener = Bind("listen", config.listen, wanted, config);
  Address& advertised = listener.advertised;
  if (!config.advertise.empty()) {
    advertised = ParseSetting("advertise", config.advertise);
    if (advertised.port.value_or(0) == 0) advertised.port = BoundPort(listener.socket);
  } else if (IsWildcard(advertised.host)) {
    advertised.host = WildcardHost(BoundAddress(listener.socket).ss_family);
  } else {
    advertised.host = wanted.host;
  }
  return listener;
}

TcpListener ListenForPayloads(const Config& config) {
  if (config.listen.empty()) return {};
  const bool is_auto = config.tcp_listen.empty();
  const std::string& text = is_auto ? config.listen : config.tcp_listen;
  Address wanted = ParseSetting("tcp.listen", text);
  if (is_auto) wanted.port = 0;
  TcpListener listener = Bind("tcp.listen", text, wanted, config);
  if (is_auto || IsWildcard(listener.advertised.host)) listener.advertised.host.clear();
  return listener;
}

}  // namespace tensorferry::transport
