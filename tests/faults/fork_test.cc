// A process that forks while its endpoint is live.

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "faults/fixture.h"
#include "support/sanitizers.h"

namespace tensorferry::testing {
namespace {

using Fork = OnEveryPath;
ON_EVERY_PATH(Fork);

TEST_P(Fork, AChildCannotUseWhatItInheritedAndItsExitHarmsNothing) {
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  sender.Deliver(receiver.address(), {.count = 2});
  EXPECT_EQ(receiver.Hold(), path());
  const auto files = RunDirFiles();

  for (Worker* parent : {&sender, &receiver}) {
    parent->Run([](Self& self) {
      InChild([&] {
        EXPECT_TRUE(Raises<Closed>([&] { self.Send("receiver", {}); }, {"forked"}));
        EXPECT_TRUE(Raises<Closed>([&] { self->TryRecv(); }, {"forked"}));
        self.held.clear();
        self.endpoint.reset();
      });
    });
  }
  EXPECT_EQ(RunDirFiles(), files);
  receiver.Receive({.first = 1});
  for (int round = 0; round < 4; ++round) ExpectToWork(sender, receiver);
  EXPECT_TRUE((path() == Path::kInline ? receiver : sender).Reaches("arena_live_slots", 1));
  receiver.Release();
}

TEST_P(Fork, AnInheritedViewKeepsItsBytes) {
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  sender.Deliver(receiver.address());
  receiver.Hold();
  receiver.Run([](Self& self) {
    const std::span<const std::byte> view = self.held[0]["x"].bytes();
    const std::vector<std::byte> expected(view.begin(), view.end());
    InChild([&] { EXPECT_TRUE(std::ranges::equal(view, expected)); });
  });
  receiver.Release();
}

// A sanitizer cannot start threads in the child of a process that has some.
#ifndef UNDER_SANITIZER
TEST_P(Fork, AChildCanMakeItsOwnEndpoint) {
  Worker parent("parent", sending);
  Worker receiver("receiver", receiving);
  ExpectToWork(parent, receiver);
  // The settings lie at the same address in the worker, which was forked after they were made.
  parent.Run([config = &sending, to = receiver.address()](Self& self) {
    InChild([&] {
      EXPECT_TRUE(Raises<ConfigError>([&] { const Endpoint twin("parent", *config); }, {"taken"}));
      self.endpoint.emplace("child", *config);
      self.Send(to.str(), {.count = 2});
      self->Close();
    });
  });
  EXPECT_EQ(receiver.Receive({.count = 2}), path());
  ExpectToWork(parent, receiver);
}
#endif

// A child of a worker that does nothing, and outlives it. It ends with this object or this process.
class Orphan {
 public:
  // Make it before the worker.
  Orphan() {
    std::array<int, 2> ends{};
    RequireCall(::pipe(ends.data()) == 0 && ::prctl(PR_SET_CHILD_SUBREAPER, 1) == 0, "pipe");
    read_end_ = ends[0];
    lifeline_ = io::Fd::Open([&] { return ends[1]; });
  }
  ~Orphan() {
    lifeline_.Reset();
    ::close(read_end_);
    if (pid_ > 0) ::waitpid(pid_, nullptr, 0);
  }
  Orphan(const Orphan&) = delete;
  Orphan& operator=(const Orphan&) = delete;

  void ForkFrom(Worker& parent) {
    pid_ = parent.Run([fd = read_end_](Self&) {
      const pid_t pid = ::fork();
      char ignored = 0;
      if (pid == 0) ::_exit(static_cast<int>(::read(fd, &ignored, 1)));
      return pid;
    });
  }

  // Once its parent is dead.
  bool IsAlive() const { return ::waitpid(pid_, nullptr, WNOHANG) == 0; }

 private:
  int read_end_ = -1;
  io::Fd lifeline_;
  pid_t pid_ = 0;
};

TEST_P(Fork, ADeadParentIsSeenAsDeadAndItsNameAndPortAreFree) {
  SetPeerTimeout(kShortPeerTimeout);
  Worker sender("sender", sending);
  Orphan orphan;
  Worker parent("receiver", receiving);
  KeepThePort(parent);
  sender.Deliver(parent.address(), {.count = 2});
  parent.Hold();
  orphan.ForkFrom(parent);
  parent.Kill();

  EXPECT_TRUE(Drains(sender));
  EXPECT_TRUE(sender.Reaches("peer_up", 0));
  Worker successor("receiver", receiving);
  ExpectToWork(sender, successor);
  EXPECT_TRUE(orphan.IsAlive());
}

// The orphan keeps ZeroMQ's local connections open, but not the handoff sockets.
TEST_F(Faults, OnOneNodeAParentsDeathShowsAtOnceThoughItsOrphanHasItsConnections) {
  SetPeerTimeout(kLongPeerTimeout);
  Worker sender("sender", sending);
  Orphan orphan;
  Worker parent("receiver", receiving);
  ExpectToWork(sender, parent);
  orphan.ForkFrom(parent);
  parent.Kill();
  EXPECT_TRUE(sender.Reaches("peer_up", 0));

  Worker successor("receiver", receiving);
  ExpectToWork(sender, successor);
  EXPECT_TRUE(orphan.IsAlive());
}

}  // namespace
}  // namespace tensorferry::testing
