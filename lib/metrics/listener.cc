#include "metrics/listener.h"

#include <fmt/core.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <charconv>
#include <memory>

#include "base/check.h"
#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::metrics {
namespace {

using AddressList = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

AddressList Lookup(const std::string& host, std::uint16_t port) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw ConfigError(fmt::format("metrics.listen: cannot resolve {}: {}", base::Quote(host),
                                  ::gai_strerror(error)));
  }
  return {found, ::freeaddrinfo};
}

ListenAddress Describe(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  TF_CHECK(::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                         NI_NUMERICHOST | NI_NUMERICSERV) == 0);
  return {.host = host.data(), .port = static_cast<std::uint16_t>(std::stoi(port.data()))};
}

bool SetOption(const io::Fd& socket, int level, int option, int value) {
  return ::setsockopt(socket.get(), level, option, &value, sizeof value) == 0;
}

}  // namespace

ListenAddress ListenAddress::Resolve(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);

  std::uint16_t port = 0;
  const std::string_view digits = colon == std::string_view::npos ? "" : text.substr(colon + 1);
  const char* const end = digits.data() + digits.size();
  const auto parsed = std::from_chars(digits.data(), end, port);
  if (parsed.ec != std::errc() || parsed.ptr != end || host.empty() ||
      host.find_first_of(bracketed ? "[]/*" : "[]/*:") != std::string_view::npos) {
    throw ConfigError(
        fmt::format("metrics.listen: expected HOST:PORT, such as 127.0.0.1:9464, [::1]:9464 or "
                    "0.0.0.0:9464, not {}",
                    base::Quote(text)));
  }

  // A name with both kinds of address gives its IPv4 one, which every scraper can reach.
  const AddressList found = Lookup(std::string(host), port);
  const addrinfo* best = found.get();
  while (best != nullptr && best->ai_family != AF_INET) best = best->ai_next;
  if (best == nullptr) best = found.get();
  return Describe(best->ai_addr, best->ai_addrlen);
}

std::string ListenAddress::ToString() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

Listener Listener::Bind(const ListenAddress& wanted) {
  const AddressList target = Lookup(wanted.host, wanted.port);
  const int family = target->ai_family;
  auto socket =
      io::Fd::Open([&] { return ::socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  // SO_REUSEADDR lets a restarted process bind while its old connections are in TIME_WAIT.
  if (!socket || !SetOption(socket, SOL_SOCKET, SO_REUSEADDR, 1) ||
      (family == AF_INET6 && !SetOption(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0)) ||
      ::bind(socket.get(), target->ai_addr, target->ai_addrlen) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0 ||
      ::getsockname(socket.get(), target->ai_addr, &target->ai_addrlen) != 0) {
    const int error = errno;
    throw ConfigError(
        fmt::format("metrics.listen: cannot listen at {}: {}. Choose another address, or port 0 "
                    "for any free one",
                    wanted.ToString(), base::FormatErrno(error)));
  }
  return {.socket = std::move(socket), .address = Describe(target->ai_addr, target->ai_addrlen)};
}

}  // namespace tensorferry::metrics
