#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "io/fd.h"
#include "io/poller.h"

// ZeroMQ aborts the process if it has no descriptor left to accept a Unix connection. So a local
// peer knocks before each connection, and is admitted only if there are descriptors for it and for
// all who were admitted before it and are still connecting.
namespace tensorferry::transport {

class ConnectGate {
 public:
  ConnectGate(io::Fd listener, io::Poller& poller);

 private:
  // A peer that is connecting. It hangs up when it has connected, or has given up.
  class Admission {
   public:
    Admission(io::Fd socket, io::Poller& poller, const std::function<void()>& on_hang_up);
    ~Admission();

   private:
    const io::Fd socket_;
    const io::Poller::Watch watch_;
  };

  void Answer();

  io::Poller& poller_;
  const io::Fd listener_;
  io::Poller::Watch watch_;
  std::uint64_t last_admission_ = 0;
  std::map<std::uint64_t, Admission> admissions_;
};

// Keep it until the connection has been made.
class ConnectRequest {
 public:
  // `socket` is connected to a ConnectGate. `on_answer` is called once, and may destroy the
  // ConnectRequest.
  ConnectRequest(io::Fd socket, io::Poller& poller, std::function<void(bool admitted)> on_answer);

 private:
  const io::Fd socket_;
  bool answered_ = false;
  const io::Poller::Watch watch_;
};

// Throws Exhausted if a connection of our own could take descriptors that admitted peers need.
void RequireDescriptorsToDial();

}  // namespace tensorferry::transport
