#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "base/fd.h"
#include "link/poller.h"

// ZeroMQ aborts the process if it has no descriptor left to accept a Unix connection. So a local
// peer knocks before each connection, and is admitted only if there are descriptors for it and for
// all who were admitted before it and are still connecting.
namespace tensorferry::link {

class Door {
 public:
  Door(base::Fd listener, Poller& poller);

 private:
  // A peer that is connecting. It hangs up when it has connected, or has given up.
  class Admission {
   public:
    Admission(base::Fd socket, Poller& poller, const std::function<void()>& on_hang_up);
    ~Admission();

   private:
    const base::Fd socket_;
    const Poller::Watch watch_;
  };

  void Answer();

  Poller& poller_;
  const base::Fd listener_;
  Poller::Watch watch_;
  std::uint64_t last_admission_ = 0;
  std::map<std::uint64_t, Admission> admissions_;
};

// Keep it until the connection has been made.
class Knock {
 public:
  // `socket` is connected to a Door. `on_answer` is called once, and may destroy the Knock.
  Knock(base::Fd socket, Poller& poller, std::function<void(bool admitted)> on_answer);

 private:
  const base::Fd socket_;
  bool answered_ = false;
  const Poller::Watch watch_;
};

// Throws Exhausted if a connection of our own could take descriptors that admitted peers need.
void RequireDescriptorsToDial();

}  // namespace tensorferry::link
