#include "faults/proxy.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <thread>
#include <vector>

#include "support/sandbox.h"
#include "transport/address.h"

namespace tensorferry::testing {
namespace {

sockaddr_in Loopback(std::uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

int NewSocket() {
  const int fd = ::socket(AF_INET, SOCK_STREAM, 0);
  const int on = 1;
  RequireCall(::setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "make a socket");
  return fd;
}

}  // namespace

Proxy::Proxy(const Text& target, std::uint16_t port) {
  void* page =
      ::mmap(nullptr, sizeof(Orders), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  RequireCall(page != MAP_FAILED, "mmap");
  orders_.reset(new (page) Orders, [](Orders* orders) { ::munmap(orders, sizeof *orders); });

  const int listener = NewSocket();
  sockaddr_in own = Loopback(port);
  own.sin_addr.s_addr = htonl(INADDR_LOOPBACK + 1);
  socklen_t size = sizeof own;
  RequireCall(::bind(listener, reinterpret_cast<sockaddr*>(&own), size) == 0 &&
                  ::getsockname(listener, reinterpret_cast<sockaddr*>(&own), &size) == 0 &&
                  ::listen(listener, SOMAXCONN) == 0,
              "listen");
  transport::Address address = transport::Address::ParseTcp(target.str());
  const sockaddr_in far = Loopback(address.port.value());
  address.host = "127.0.0.2";
  address.port = ntohs(own.sin_port);
  address_ = address.ToString();

  const auto serve = [this, far](int client) {
    const int server = NewSocket();
    if (::connect(server, reinterpret_cast<const sockaddr*>(&far), sizeof far) == 0) {
      Orders none;
      const std::jthread back([&] { Relay(server, client, none); });
      Relay(client, server, *orders_);
    }
    ::close(client);
    ::close(server);
  };
  child_.emplace([&] {
    while (true) std::thread(serve, ::accept(listener, nullptr, nullptr)).detach();
  });
  ::close(listener);
}

void Proxy::Relay(int from, int to, Orders& orders) {
  std::vector<char> bytes(64 * kKiB);
  for (std::uint64_t begin = 0, end = 0;; begin = end) {
    const ssize_t size = ::recv(from, bytes.data(), bytes.size(), 0);
    if (size <= 0) break;
    end = begin + size;
    if (const std::uint64_t at = orders.flip_at; at >= begin && at < end) {
      bytes[at - begin] = static_cast<char>(~bytes[at - begin]);
      orders.flip_at = kNever;
      ++orders.faults;
    }
    if (end > orders.stall_at) {
      ++orders.faults;
      Eventually([&] { return end <= orders.stall_at; }, std::chrono::hours(1));
    }
    if (end > orders.cut_at) {
      ++orders.faults;
      break;
    }
    if (orders.wanted &&
        ::memmem(bytes.data(), size, orders.wanted->data(), orders.wanted->size()) != nullptr) {
      orders.seen = true;
    }
    orders.relayed += size;
    if (::send(to, bytes.data(), size, MSG_NOSIGNAL) != size) break;
  }
  ::shutdown(from, SHUT_RDWR);
  ::shutdown(to, SHUT_RDWR);
}

}  // namespace tensorferry::testing
