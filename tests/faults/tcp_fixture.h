#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <fstream>

#include "faults/fixture.h"
#include "faults/proxy.h"
#include "transport/keys.h"

namespace tensorferry::testing {

// The port of `tcp.listen`. Its socket is the only one that defers accepts.
inline std::uint16_t PayloadPort(Worker& worker) {
  return worker.Run([](Self&) -> std::uint16_t {
    for (int fd = 0; fd < 1024; ++fd) {
      int seconds = 0;
      socklen_t size = sizeof seconds;
      if (::getsockopt(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, &size) != 0 || seconds == 0)
        continue;
      sockaddr_in address{};
      size = sizeof address;
      ::getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size);
      return ntohs(address.sin_port);
    }
    return 0;
  });
}

// The sender dials the receiver through a proxy, and so looks for its payload port at that host
// too.
class Tcp : public Faults, public ::testing::WithParamInterface<bool> {
 protected:
  Tcp() {
    Use(Path::kInline);
    sending.tcp_streams = receiving.tcp_streams = 2;
    if (!has_keys()) return;
    const auto keys = transport::KeyPair::Generate();
    sending.curve_key = receiving.curve_key = keys_.path() + "/key";
    sending.curve_allow = receiving.curve_allow = keys_.path() + "/allowed";
    std::ofstream(sending.curve_key) << "secret " << transport::ToHex(keys.secret) << '\n';
    std::ofstream(sending.curve_allow) << "public " << transport::ToHex(keys.public_key) << '\n';
  }

  static bool has_keys() { return GetParam(); }

  void StartBlocked() {
    sender.emplace("sender", sending);
    receiver.emplace("receiver", receiving);
    to = frames_.emplace(receiver->address()).address();
  }

  void OpenThePort() {
    const std::uint16_t port = PayloadPort(*receiver);
    payloads.emplace("tcp://127.0.0.1:" + std::to_string(port), port);
  }

  void Start() {
    StartBlocked();
    OpenThePort();
  }

  void ExpectNoChunks() {
    EXPECT_EQ(receiver->Stat("path_fallbacks_total", "tcp_blocked"), 0);
    EXPECT_EQ(receiver->Logged({"slower chunks"}), 0);
    EXPECT_LT(frames_->relayed(), 64 * kKiB);
    EXPECT_TRUE(Drains(*sender));
  }

  std::optional<Worker> sender;
  std::optional<Worker> receiver;
  std::optional<Proxy> payloads;
  Text to;

 private:
  std::optional<Proxy> frames_;
  TempDir keys_;
};

}  // namespace tensorferry::testing
