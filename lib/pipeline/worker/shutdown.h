#pragma once

#include <atomic>
#include <span>
#include <thread>
#include <vector>

#include "base/clock.h"

// How a worker's process ends.
namespace tensorferry::pipeline {

class Worker;

// SIGINT and SIGTERM, and SIGHUP unless it is ignored, as under nohup, or already has a handler.
std::vector<int> StopSignals();

// Drains a worker at a signal, closes it, and then limits how long the process lives. It has a
// thread of its own, so nothing that the handler does can delay it.
class Shutdown {
 public:
  Shutdown(Worker& worker, std::span<const int> signals);
  // Without a Wait before it, this leaves the worker as it is.
  ~Shutdown();
  Shutdown(const Shutdown&) = delete;
  Shutdown& operator=(const Shutdown&) = delete;

  // Until the worker has closed. If a call of the handler still runs then, the process exits.
  void Wait();

  // The signal handler. In a forked child it takes the signal's default action instead.
  static void OnSignal(int signal);

 private:
  void Run(Worker& worker) const;

  std::atomic<bool> abandoned_{false};
  std::thread thread_;
};

// Ends the process with `status` if it still runs at `deadline`, as when it waits for a thread of
// the handler's. An ordinary exit always gets two seconds.
void ExitBy(base::Time deadline, int status);

}  // namespace tensorferry::pipeline
