#include "faults/isolation.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <grp.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>

#include "support/child.h"

namespace tensorferry::testing {
namespace {

io::Fd OpenNamespace(const std::string& path) {
  io::Fd fd = io::Fd::Open([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC); });
  RequireCall(static_cast<bool>(fd), "open a namespace");
  return fd;
}

bool EnterNewNetwork() {
  if (::unshare(CLONE_NEWNET) != 0) return false;
  const io::Fd socket = io::Fd::Open([] { return ::socket(AF_INET, SOCK_DGRAM, 0); });
  ifreq loopback{};
  std::string("lo").copy(loopback.ifr_name, IFNAMSIZ);
  loopback.ifr_flags = IFF_UP;
  RequireCall(::ioctl(socket.get(), SIOCSIFFLAGS, &loopback) == 0, "bring loopback up");
  return true;
}

}  // namespace

bool CanIsolate() {
  static const bool can = EnterNewNetwork();
  return can;
}

void BecomeUser(uid_t user) {
  RequireCall(::setgroups(0, nullptr) == 0 && ::setgid(user) == 0 && ::setuid(user) == 0, "setuid");
  // A change of user resets both.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::prctl(PR_SET_DUMPABLE, 1);
}

void SetHostName(const std::string& name) {
  RequireCall(::unshare(CLONE_NEWUTS) == 0 && ::sethostname(name.data(), name.size()) == 0,
              "sethostname");
}

void SetLimit(int resource, rlim_t soft) {
  rlimit limit{};
  ::getrlimit(resource, &limit);
  limit.rlim_cur = soft;
  RequireCall(::setrlimit(resource, &limit) == 0, "setrlimit");
}

void InNewPidNamespace(const std::function<void()>& fork) {
  const io::Fd home = OpenNamespace("/proc/self/ns/pid");
  RequireCall(::unshare(CLONE_NEWPID) == 0, "make a PID namespace");
  fork();
  RequireCall(::setns(home.get(), CLONE_NEWPID) == 0, "leave a PID namespace");
}

Network::Network() : owner_(::getpid()) {
  const io::Fd home = OpenNamespace("/proc/self/ns/net");
  RequireCall(EnterNewNetwork(), "make a network namespace");
  namespace_ = OpenNamespace("/proc/self/ns/net");
  RequireCall(::setns(home.get(), CLONE_NEWNET) == 0, "leave a network namespace");
}

void Network::Enter() const {
  RequireCall(::setns(OpenNamespace(path()).get(), CLONE_NEWNET) == 0, "enter a network namespace");
}

void Network::Run(const std::string& command) const {
  InChild([&] {
    Enter();
    const std::string script = "set -e; PATH=$PATH:/usr/sbin:/sbin; " + command;
    RequireCall(::execl("/bin/sh", "sh", "-c", script.c_str(), nullptr) == 0, "run /bin/sh");
  });
}

std::string Network::path() const {
  return fmt::format("/proc/{}/fd/{}", owner_, namespace_.get());
}

}  // namespace tensorferry::testing
