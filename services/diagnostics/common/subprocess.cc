#include "diagnostics/common/subprocess.h"

#include <fmt/core.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <sysexits.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>
#include <utility>

#include "base/random.h"
#include "cli/settings.h"
#include "cli/stop.h"
#include "cli/system.h"
#include "tensorferry/error.h"

namespace tensorferry::diagnostics {
namespace {

pid_t Spawn(std::vector<std::string> arguments, const io::Fd& input) {
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, input.get(), STDIN_FILENO);
  pid_t pid = 0;
  const int error = ::posix_spawn(&pid, "/proc/self/exe", &actions, nullptr, argv.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  errno = error;
  cli::Require(error == 0, "start a worker process");
  return pid;
}

}  // namespace

ControlSocket ControlSocket::ToParent() {
  // A parent that died before this has closed the socket, which ends this process too.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::prctl(PR_SET_NAME, "tensorferry");
  std::signal(SIGINT, SIG_IGN);
  return ControlSocket(io::Fd::Open([] { return STDIN_FILENO; }));
}

bool ControlSocket::closed() const {
  pollfd hang_up{socket_.get(), POLLRDHUP, 0};
  return ::poll(&hang_up, 1, 0) > 0;
}

void ControlSocket::WriteText(const std::string& text) const {
  const ssize_t sent = ::send(socket_.get(), text.data(), text.size(), MSG_NOSIGNAL);
  cli::Require(sent >= 0 || errno == EPIPE || errno == ECONNRESET, "write to the other process");
}

std::optional<std::string> ControlSocket::ReadText() const {
  if (!cli::AwaitReadable(socket_.get())) throw cli::Stopped();
  std::array<char, 1024> line{};
  const ssize_t size = ::recv(socket_.get(), line.data(), line.size(), 0);
  if (size <= 0) return std::nullopt;
  return std::string(line.data(), static_cast<std::size_t>(size));
}

void ControlSocket::ThrowClosed() { throw PeerLost("the other process has ended"); }

Subprocess::Subprocess(const std::string& command, const Config& config,
                       const std::vector<std::string>& arguments)
    : command_(command) {
  std::array<int, 2> ends{};
  cli::Require(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0,
               "make a socket pair");
  control_ = ControlSocket(io::Fd::Open([&] { return ends[0]; }));
  const io::Fd theirs = io::Fd::Open([&] { return ends[1]; });

  std::vector<std::string> line = cli::ToFlags(config);
  line.insert(line.begin(), {"tensorferry", command});
  line.insert(line.end(), arguments.begin(), arguments.end());
  pid_ = Spawn(std::move(line), theirs);
}

Subprocess::~Subprocess() {
  if (pid_ != 0) End(std::chrono::seconds(2));
}

void Subprocess::Signal(int signal) const {
  if (pid_ != 0) ::kill(pid_, signal);
}

void Subprocess::Finish() {
  const int wait_status = End(kExitTime);
  if (wait_status != 0) Fail(wait_status);
}

int Subprocess::End(Duration timeout) {
  control_ = ControlSocket(io::Fd());
  const pid_t pid = std::exchange(pid_, 0);
  const base::Time deadline = base::Clock::now() + timeout;
  int wait_status = 0;
  while (::waitpid(pid, &wait_status, WNOHANG) == 0) {
    if (base::Clock::now() > deadline) ::kill(pid, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return wait_status;
}

void Subprocess::Fail(int wait_status) const {
  cli::ThrowIfStopRequested();
  if (WIFSIGNALED(wait_status)) {
    throw cli::ProcessFailed(
        fmt::format("the process {} was killed by signal {}", command_, WTERMSIG(wait_status)),
        EXIT_FAILURE);
  }
  const int status = WEXITSTATUS(wait_status);
  throw cli::ProcessFailed(fmt::format("the process {} exited with {}", command_, status),
                           status == EX_CONFIG ? EX_CONFIG : EXIT_FAILURE);
}

Config PrivateConfig(Config config, const std::string& purpose) {
  config.group = fmt::format("{}-{:x}", purpose, base::RandomId());
  config.listen.clear();
  config.advertise.clear();
  config.metrics_listen.clear();
  config.log_level = config.log_level.value_or(LogLevel::kWarning);
  return config;
}

}  // namespace tensorferry::diagnostics
