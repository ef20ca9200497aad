#include "pipeline/worker/shutdown.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "base/log.h"
#include "base/thread.h"
#include "pipeline/worker/worker.h"

namespace tensorferry::pipeline {
namespace {

constexpr Duration kSignalDelay = std::chrono::milliseconds(100);
constexpr Duration kLeastExitTime = std::chrono::seconds(2);

std::atomic<bool> signalled{false};
std::atomic<pid_t> worker_pid{0};

}  // namespace

std::vector<int> StopSignals() {
  struct sigaction hang_up {};
  ::sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_DFL) return {SIGINT, SIGTERM};
  return {SIGINT, SIGTERM, SIGHUP};
}

Shutdown::Shutdown(Worker& worker, std::span<const int> signals) {
  worker_pid = ::getpid();
  struct sigaction action {};
  action.sa_handler = OnSignal;
  action.sa_flags = SA_RESTART;
  for (const int signal : signals) ::sigaction(signal, &action, nullptr);
  thread_ = base::StartThread("tf-shutdown", [this, &worker] { Run(worker); });
}

Shutdown::~Shutdown() {
  abandoned_ = true;
  Wait();
}

void Shutdown::Wait() {
  if (thread_.joinable()) thread_.join();
}

// A fork handler would come too late for a child that is signalled as soon as it exists.
void Shutdown::OnSignal(int signal) {
  if (::getpid() == worker_pid) {
    signalled = true;
  } else {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

void Shutdown::Run(Worker& worker) const {
  while (!worker.AwaitStop(kSignalDelay)) {
    if (abandoned_) return;
    if (signalled) worker.Drain();
  }
  // A handler that ignores its cancel can be neither joined nor destroyed.
  if (!worker.Close()) std::quick_exit(EXIT_FAILURE);
  ExitBy(worker.drain_deadline(), EXIT_SUCCESS);
}

void ExitBy(base::Time deadline, int status) {
  deadline = std::max(deadline, base::Clock::now() + kLeastExitTime);
  try {
    base::StartThread("tf-exit", [deadline, status] {
      std::this_thread::sleep_until(deadline);
      base::Log(LogLevel::kWarning,
                "exiting without waiting any longer for the handler's threads, children or "
                "clean-up");
      std::quick_exit(status);
    }).detach();
  } catch (const Exhausted& error) {
    base::Log(LogLevel::kWarning, "nothing limits the time to exit: {}", error.what());
  }
}

}  // namespace tensorferry::pipeline
