#pragma once

#include <functional>

#include "base/fd.h"
#include "link/poller.h"

// ZeroMQ aborts the process if it has no descriptor left to accept a Unix connection. So a local
// peer knocks before it dials, and is kept waiting for as long as descriptors are short.
namespace tensorferry::link {

class Door {
 public:
  Door(base::Fd listener, Poller& poller);

 private:
  void Answer() const;

  const base::Fd listener_;
  const Poller::Watch watch_;
};

class Knock {
 public:
  // `socket` is connected to a Door. `on_answer` may destroy the Knock.
  Knock(base::Fd socket, Poller& poller, std::function<void()> on_answer);

 private:
  const base::Fd socket_;
  const Poller::Watch watch_;
};

}  // namespace tensorferry::link
