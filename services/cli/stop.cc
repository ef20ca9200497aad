#include "cli/stop.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <atomic>
#include <csignal>

#include "cli/system.h"

namespace tensorferry::cli {
namespace {

std::atomic<int> caught{0};
std::atomic<int> wake_fd{-1};  // Open for the life of the process.

void OnSignal(int signal) {
  const int saved = errno;
  caught = signal;
  ::eventfd_write(wake_fd, 1);
  errno = saved;
}

}  // namespace

Stopped::Stopped()
    : std::runtime_error(caught == SIGINT ? "stopped by SIGINT" : "stopped by SIGTERM"),
      status_(128 + caught) {}

void CatchStopSignals() {
  wake_fd = ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  Require(wake_fd >= 0, "make an eventfd");
  struct sigaction action {};
  action.sa_handler = OnSignal;
  action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
  for (const int signal : {SIGINT, SIGTERM}) ::sigaction(signal, &action, nullptr);
}

bool StopRequested() { return caught != 0; }

void ThrowIfStopRequested() {
  if (StopRequested()) throw Stopped();
}

bool AwaitReadable(int fd) {
  std::array<pollfd, 2> fds = {{{fd, POLLIN, 0}, {wake_fd, POLLIN, 0}}};
  while (::poll(fds.data(), fds.size(), -1) < 0) Require(errno == EINTR, "poll");
  return !StopRequested();
}

}  // namespace tensorferry::cli
