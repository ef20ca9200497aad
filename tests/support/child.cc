#include "support/child.h"

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <system_error>

namespace tensorferry::testing {

Child::Child(const std::function<void()>& body) {
  std::fflush(nullptr);
  pid_ = ::fork();
  RequireCall(pid_ >= 0, "fork");
  if (pid_ != 0) return;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  EXPECT_NO_THROW(body());
  std::fflush(nullptr);
  ::_exit(::testing::Test::HasFailure() ? 1 : 0);
}

Child::~Child() {
  Signal(SIGKILL);
  Wait();
}

void Child::Signal(int number) const {
  if (pid_ > 0) ::kill(pid_, number);
}

int Child::Wait() {
  int status = -1;
  if (pid_ > 0 && ::waitpid(pid_, &status, WUNTRACED) == pid_ && !WIFSTOPPED(status)) pid_ = 0;
  return status;
}

void InChild(const std::function<void()>& body) { EXPECT_EQ(Child(body).Wait(), 0); }

int ExitCodeOfChild(const std::function<int()>& body) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(body());
  int status = 0;
  EXPECT_EQ(::waitpid(child, &status, 0), child);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

void RequireCall(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

}  // namespace tensorferry::testing
