#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "io/fd.h"

namespace tensorferry::gateway {

// Accepts the gateway's connections. gRPC's own listener stops for good when the process is out of
// descriptors for a moment, and would let clients take those that the workers' connections need.
class Listener {
 public:
  // Listens on each address of `host`. Port 0 takes a free one. A connection whose client takes no
  // bytes for `silence` is closed. Throws ConfigError.
  Listener(std::string_view protocol, const std::string& host, std::uint16_t port,
           Duration silence);
  ~Listener() { Stop(); }
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  std::uint16_t port() const { return port_; }
  // `take` gets each connection's descriptor, on the listener's thread.
  void Start(std::function<void(int)> take);
  // New connections are refused from now on.
  void Stop();
  // Whether it has ended without being stopped.
  bool has_failed() const { return has_failed_; }

 private:
  // False, with errno, if it cannot.
  bool Listen(const std::string& numeric_host);
  void Run(const std::function<void(int)>& take);
  // False if the socket no longer listens.
  bool Accept(int socket, const std::function<void(int)>& take) const;

  std::uint16_t port_;
  const Duration silence_;
  std::vector<io::Fd> sockets_;
  std::atomic<bool> is_stopping_{false};
  std::atomic<bool> has_failed_{false};
  std::thread thread_;
};

}  // namespace tensorferry::gateway
