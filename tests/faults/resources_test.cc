// Descriptors, locked memory, a strict cap and CPU time.

#include <sys/stat.h>
#include <unistd.h>

#include <ctime>
#include <deque>

#include "base/clock.h"
#include "faults/fixture.h"
#include "memory/pinning/pinner.h"
#include "support/sanitizers.h"

namespace tensorferry::testing {
namespace {

// With only the standard three, nothing new can be opened, and what is open goes on working.
constexpr rlim_t kNone = 3;
constexpr rlim_t kPlenty = 1024;

void LimitDescriptors(Worker& worker, rlim_t limit) {
  worker.Run([limit](Self&) { SetLimit(RLIMIT_NOFILE, limit); });
}

using Resources = Faults;

TEST_F(Resources, AReceiverOutOfDescriptorsGetsANewSegmentsMessagesInline) {
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  ExpectToWork(sender, receiver);
  LimitDescriptors(receiver, kNone);

  // It has no room of its own for them either, but for its heap.
  const Batch batch{.size = 20 * kMiB, .count = 2};
  sender.Deliver("receiver", batch);
  EXPECT_EQ(receiver.Receive(batch), Path::kInline);
  EXPECT_EQ(receiver.Logged({"RLIMIT_NOFILE", "inline"}), 1);
  LimitDescriptors(receiver, kPlenty);
  EXPECT_EQ(receiver.Stat("path_fallbacks_total", "segment_refused"), 2);
  EXPECT_TRUE(Drains(sender));

  sender.Deliver("receiver", {.size = 70 * kMiB});
  EXPECT_EQ(receiver.Receive({.size = 70 * kMiB}), Path::kShm);
}

using Descriptors = OnEveryPath;
ON_EVERY_PATH(Descriptors);

TEST_P(Descriptors, AReceiverWithNoneTakesANewPeerOnceItHasSome) {
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  LimitDescriptors(receiver, kNone);
  EXPECT_TRUE(Raises<Timeout>([&] { sender.Send(receiver.address(), {.timeout = 200ms}); }));
  LimitDescriptors(receiver, kPlenty);
  ExpectToWork(sender, receiver);
}

TEST_P(Descriptors, ASenderWithNoneFailsCleanlyAndRecovers) {
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);
  LimitDescriptors(sender, kNone);
  EXPECT_TRUE(Raises<Timeout>([&] { sender.Send(receiver.address(), {.timeout = 200ms}); },
                              {"Too many open files"}));
  LimitDescriptors(sender, kPlenty);
  ExpectToWork(sender, receiver);
}

class Pinning : public Faults {
 protected:
  // Several segments on each side, each of which is refused.
  void ExpectToWorkUnpinned(const Worker::Place& place, const char* reason,
                            std::initializer_list<std::string_view> warning) {
    Worker sender("sender", sending, place);
    Worker receiver("receiver", receiving, place);
    const Batch batch{.size = 3 * kMiB, .count = 6};
    sender.Deliver("receiver", batch);
    EXPECT_EQ(receiver.Hold(batch), Path::kShm);
    for (Worker* each : {&sender, &receiver}) {
      EXPECT_TRUE(Eventually([&] { return each->Stat("pin_failures_total", reason) > 1; }));
      EXPECT_TRUE(Eventually([&] { return each->Logged(warning) == 1; }));
      EXPECT_TRUE(each->Reaches("pinned_bytes", 0));
      EXPECT_TRUE(Eventually([&] { return StatusBytes(*each, "VmLck:") == 0; }));
    }
    receiver.Release();
  }
};

TEST_F(Pinning, ARefusedMlockWarnsOnceAndLeavesNothingLocked) {
  ASSERT_EQ(::chmod(node.shm.path().c_str(), 01777), 0);
  sending.spill_max = receiving.spill_max = 0;
  const auto limited_to = [](rlim_t bytes) {
    return Worker::Place{.prepare = [bytes] {
      SetLimit(RLIMIT_MEMLOCK, bytes);
      if (::geteuid() == 0) BecomeUser(kOtherUser);  // Root may lock past the limit.
    }};
  };
  ExpectToWorkUnpinned(limited_to(0), "mlock", {"mlock of", "MiB", "EPERM"});
  ExpectToWorkUnpinned(limited_to(64 * kKiB), "mlock",
                       {"mlock of", "MiB", "ENOMEM", "RLIMIT_MEMLOCK is 64 KiB"});
}

class RefusingDriver : public memory::Registrar {
 public:
  std::optional<std::string> Register(memory::Pages, bool) override { return "out of memory (2)"; }
  void Unregister(memory::Pages) override { ADD_FAILURE() << "nothing was registered"; }
};

TEST_F(Pinning, ARefusedRegistrationWarnsOnceAndLeavesNothingPinned) {
  const Worker::Place place{.prepare = [] {
    memory::Pinner::Get().StartRegistering(std::make_unique<RefusingDriver>());
  }};
  ExpectToWorkUnpinned(place, "cuda", {"MiB", "out of memory (2)"});
}

using StrictCap = OnEveryPath;
INSTANTIATE_TEST_SUITE_P(, StrictCap, ::testing::Values(Path::kShm, Path::kInline), PathName);

TEST_P(StrictCap, ReleasesReachAThreadThatBothSendsAndReceives) {
  sending.on_full = OnFull::kWait;
  sending.arena_max = 4 * kMiB;
  Worker sender("sender", sending);
  Worker echo("echo", receiving);
  // No two of these fit the arena, and the sender reads no answer until it has sent them all.
  const Batch batch{.size = 3 * kMiB, .count = 20};
  echo.Start([batch](Self& self) {
    for (std::uint64_t seed = 0; seed < batch.count; ++seed) {
      const Peer from = self.Receive({.size = batch.size, .first = seed})[0].sender();
      self.Send(from, {.size = 64, .first = seed});
    }
  });
  sender.Run([batch, to = echo.address()](Self& self) {
    self.Send(to.str(), batch);
    self.Receive({.size = 64, .count = batch.count});
  });
  echo.Finish();
  EXPECT_EQ(sender.Stat("spills_total"), 0);
  EXPECT_TRUE(Drains(sender));

  echo.Stop();
  sender.Send(echo.address(), {.size = 3 * kMiB});
  EXPECT_TRUE(Raises<Exhausted>(
      [&] { sender.Send(echo.address(), {.size = 3 * kMiB, .first = 1, .timeout = 100ms}); },
      {"arena.max", "on_full is wait"}));
  echo.Continue();
  echo.Receive({.size = 3 * kMiB});
  ExpectToWork(sender, echo);
}

// A sanitizer's own work would be most of what is measured.
#ifndef UNDER_SANITIZER
double CpuSeconds(const Worker& worker) {
  clockid_t clock = 0;
  timespec used{};
  RequireCall(
      ::clock_getcpuclockid(worker.pid(), &clock) == 0 && ::clock_gettime(clock, &used) == 0,
      "read a process's CPU time");
  return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) * 1e-9;
}

TEST_F(Resources, AnIdleEndpointWithEightPeersUsesUnderHalfAPercentOfACore) {
  constexpr Duration kIdle = 10s;
  Worker hub("hub", sending);
  std::deque<Worker> peers;
  for (int i = 0; i < 8; ++i) {
    if (i == 4) Use(Path::kInline);
    ExpectToWork(hub, peers.emplace_back("peer-" + std::to_string(i), receiving));
  }
  ASSERT_TRUE(Drains(hub));

  // A receive that waits counts as idle too.
  const double before = CpuSeconds(hub);
  EXPECT_TRUE(Raises<Timeout>([&] { hub.Receive({.timeout = kIdle}); }));
  const double share = (CpuSeconds(hub) - before) / base::Seconds(kIdle);
  RecordProperty("share_of_a_core", std::to_string(share));
  EXPECT_LT(share, 0.005);
  EXPECT_EQ(hub.Stat("peer_up"), 8);
}
#endif

}  // namespace
}  // namespace tensorferry::testing
