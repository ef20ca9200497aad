#include "base/fork.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>

#include "base/thread.h"
#include "io/fd.h"
#include "support/child.h"

namespace tensorferry::base {
namespace {

using testing::ExitCodeOfChild;

io::Fd OpenNull() {
  return io::Fd::Open([] { return ::open("/dev/null", O_RDONLY | O_CLOEXEC); });
}

bool IsOpen(int fd) { return ::fcntl(fd, F_GETFD) >= 0; }

TEST(Fork, AChildLosesOurDescriptorsAndNeverClosesTheirSuccessors) {
  io::Fd fd = OpenNull();
  const int number = fd.get();
  EXPECT_EQ(ExitCodeOfChild([&] {
              if (IsOpen(number)) return 1;
              ::dup2(STDERR_FILENO, number);
              fd.Reset();
              return IsOpen(number) ? 0 : 2;
            }),
            0);
  EXPECT_TRUE(IsOpen(number));
}

TEST(Fork, AChildKeepsADescriptorThatReusesOneOfOurNumbers) {
  const int number = OpenNull().get();
  ASSERT_EQ(::dup2(STDERR_FILENO, number), number);
  EXPECT_EQ(ExitCodeOfChild([&] { return IsOpen(number) ? 0 : 1; }), 0);
  ::close(number);
}

TEST(Fork, AChildFaultsOnOurMappings) {
  constexpr std::size_t kSize = 4096;
  void* page = ::mmap(nullptr, kSize, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(page, MAP_FAILED);
  const auto read = [&] { return int{*static_cast<volatile unsigned char*>(page)}; };
  ForkGuard().AddMapping(page, kSize);
  EXPECT_EQ(ExitCodeOfChild([&] {
              std::signal(SIGSEGV, SIG_DFL);  // Not a sanitizer's report.
              return read();
            }),
            -SIGSEGV);
  ForkGuard().RemoveMapping(page);
  EXPECT_EQ(ExitCodeOfChild(read), 0);
  ::munmap(page, kSize);
}

TEST(Fork, OnlyItsMakerDestroysAProcessBoundObject) {
  const auto witness = std::make_shared<int>();
  auto bound = MakeProcessBound<std::shared_ptr<int>>(witness);
  const auto holders_after_reset = [&] {
    bound.reset();
    return static_cast<int>(witness.use_count());
  };
  EXPECT_EQ(ExitCodeOfChild(holders_after_reset), 2);
  EXPECT_EQ(holders_after_reset(), 1);
}

TEST(Fork, AChildGetsFreshPerProcessState) {
  struct State {
    int value = 0;
  };
  PerProcess<State>().value = 7;
  EXPECT_EQ(ExitCodeOfChild([] { return PerProcess<State>().value; }), 0);
  EXPECT_EQ(PerProcess<State>().value, 7);
}

TEST(Thread, LeavesSignalsToTheApplication) {
  const auto blocks = [](int signal) {
    sigset_t mask;
    ::pthread_sigmask(SIG_BLOCK, nullptr, &mask);
    return sigismember(&mask, signal) == 1;
  };
  StartThread("tf-test", [&] {
    EXPECT_TRUE(blocks(SIGINT));
    EXPECT_FALSE(blocks(SIGSEGV));
  }).join();
  EXPECT_FALSE(blocks(SIGINT));
}

}  // namespace
}  // namespace tensorferry::base
