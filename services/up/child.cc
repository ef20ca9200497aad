#include "up/child.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "cli/stop.h"
#include "cli/system.h"

namespace tensorferry::up {
namespace {

constexpr std::size_t kLongestLine = 64 * 1024;

[[noreturn]] void BecomeChild(char* const* argv, int output, int kept, pid_t parent,
                              const sigset_t& mask) {
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  cli::ReleaseStopSignals();
  ::pthread_sigmask(SIG_SETMASK, &mask, nullptr);
  ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  ::dup2(output, STDOUT_FILENO);
  ::dup2(output, STDERR_FILENO);
  ::fcntl(kept, F_SETFD, 0);
  if (::getppid() == parent) ::execv("/proc/self/exe", argv);
  ::_exit(EXIT_FAILURE);
}

}  // namespace

Child::Child(std::vector<std::string> arguments, int kept) {
  arguments.insert(arguments.begin(), "tensorferry");
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);

  std::array<int, 2> ends{};
  cli::Require(::pipe2(ends.data(), O_CLOEXEC) == 0, "make a pipe");
  output_ = io::Fd::Open([&] { return ends[0]; });
  ::fcntl(ends[0], F_SETFL, O_NONBLOCK);
  // Our own handlers must not take a signal that is meant for the child.
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const pid_t parent = ::getpid();
  pid_ = ::fork();
  if (pid_ == 0) BecomeChild(argv.data(), ends[1], kept, parent, before);
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  ::close(ends[1]);
  cli::Require(pid_ > 0, "start a process");
  ::setpgid(pid_, pid_);
}

// Until it is reaped, its number cannot be another group's.
Child::~Child() {
  ::kill(-pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

void Child::ReadLines(const std::function<void(std::string_view)>& take) {
  if (!output_) return;
  std::string block(kLongestLine, '\0');
  const ssize_t got = ::read(output_.get(), block.data(), block.size());
  if (got == 0) output_.Reset();
  if (got > 0) partial_.append(block, 0, got);
  std::string_view left = partial_;
  for (std::size_t end = 0; (end = left.find_first_of("\r\n")) != std::string_view::npos;
       left.remove_prefix(end + 1)) {
    if (end > 0) take(left.substr(0, end));
  }
  if (left.size() > kLongestLine || (got == 0 && !left.empty())) take(std::exchange(left, {}));
  partial_ = std::string(left);
}

std::string Child::Exit::Describe() const {
  if (signal == 0) return fmt::format("exited with {}", status);
  const char* const name = ::sigabbrev_np(signal);
  if (name == nullptr) return fmt::format("was killed by signal {}", signal);
  return fmt::format("was killed by SIG{} ({})", name, ::sigdescr_np(signal));
}

std::optional<Child::Exit> Child::Status() const {
  siginfo_t info{};
  ::waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT);
  if (info.si_pid == 0) return std::nullopt;
  return info.si_code == CLD_EXITED ? Exit{.status = info.si_status}
                                    : Exit{.signal = info.si_status};
}

}  // namespace tensorferry::up
