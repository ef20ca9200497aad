#pragma once

#include <string>

#include "base/clock.h"
#include "io/poller.h"
#include "transport/presence.h"
#include "transport/zmq/zmq_socket.h"

namespace tensorferry::transport {

// Makes an endpoint's files in run_dir again when they are deleted, as systemd does at logout.
class RunDirKeeper {
 public:
  RunDirKeeper(Presence& presence, io::Poller& poller, ZmqSocket& local_router)
      : presence_(presence), poller_(poller), local_router_(local_router) {}

  // Returns when it is next needed.
  base::Time Tick(base::Time now);
  // Restores what is missing at once.
  void Restore();

 private:
  Presence& presence_;
  io::Poller& poller_;
  ZmqSocket& local_router_;
  base::Time next_check_;
  bool found_missing_ = false;  // At the last check.
  std::string failure_;         // Of the last attempt.
};

}  // namespace tensorferry::transport
