#include "worker/init.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "cli/system.h"

namespace tensorferry::worker {
namespace {

[[noreturn]] void ServeAsInit(pid_t child, const sigset_t& signals) {
  while (true) {
    const int signal = ::sigwaitinfo(&signals, nullptr);
    if (signal > 0 && signal != SIGCHLD) ::kill(child, signal);
    int status = 0;
    for (pid_t ended = 0; (ended = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended == child) ::_exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
    }
  }
}

}  // namespace

void ForkFromInit() {
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, the child's end could not be seen.
  const pid_t child = ::fork();
  if (child > 0) ServeAsInit(child, all);
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  cli::Require(child == 0, "start the worker's process");
}

}  // namespace tensorferry::worker
