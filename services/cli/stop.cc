#include "cli/stop.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <string>

#include "base/clock.h"
#include "cli/system.h"
#include "pipeline/worker/shutdown.h"

namespace tensorferry::cli {
namespace {

// `timeout` and other wrappers pass one signal on twice: to the process, and to its group.
constexpr Duration kEchoTime = std::chrono::seconds(1);

std::atomic<int> caught{0};
std::atomic<base::Time> first_caught;
std::atomic<int> wake_fd{-1};  // Open for the life of the process.

void OnSignal(int signal) {
  const int saved = errno;
  const base::Time now = base::Clock::now();
  if (caught == 0) {
    first_caught = now;
    caught = signal;
    ::eventfd_write(wake_fd, 1);
  } else if (signal != SIGHUP && now - first_caught.load() > kEchoTime) {
    if (::getpid() == 1) ::_exit(128 + signal);  // The kernel gives PID 1 no default actions.
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
  errno = saved;
}

std::string StopSignalName(int signal) {
  if (signal == SIGHUP) return "SIGHUP";
  return signal == SIGINT ? "SIGINT" : "SIGTERM";
}

}  // namespace

Stopped::Stopped()
    : std::runtime_error("stopped by " + StopSignalName(caught)), status_(128 + caught) {}

void CatchStopSignals() {
  wake_fd = ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  Require(wake_fd >= 0, "make an eventfd");
  struct sigaction action {};
  action.sa_handler = OnSignal;
  action.sa_flags = SA_RESTART;
  for (const int signal : pipeline::StopSignals()) ::sigaction(signal, &action, nullptr);
}

void ReleaseStopSignals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action {};
    ::sigaction(signal, nullptr, &action);
    if (action.sa_handler == OnSignal) std::signal(signal, SIG_DFL);
  }
}

bool StopRequested() { return caught != 0; }

void ThrowIfStopRequested() {
  if (StopRequested()) throw Stopped();
}

bool AwaitStop(Duration time) {
  pollfd woken{wake_fd, POLLIN, 0};
  ::poll(&woken, 1, static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(time).count()));
  return StopRequested();
}

bool AwaitReadable(int fd) {
  std::array<pollfd, 2> fds = {{{fd, POLLIN, 0}, {wake_fd, POLLIN, 0}}};
  while (::poll(fds.data(), fds.size(), -1) < 0) Require(errno == EINTR, "poll");
  return !StopRequested();
}

}  // namespace tensorferry::cli
