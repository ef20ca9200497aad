// Peers that die, by SIGKILL unless a test says otherwise.

#include <random>

#include "faults/fixture.h"

namespace tensorferry::testing {
namespace {

using Crash = OnEveryPath;
ON_EVERY_PATH(Crash);

TEST_P(Crash, KillingBothSidesGivesEveryByteBack) {
  REQUIRE_PRIVILEGE(CanMount(), "mount a tmpfs");
  const auto dirs = {&node.shm, &node.spill, &other_node.shm, &other_node.spill};
  for (TempDir* dir : dirs) dir->MountTmpfs(64 * kMiB);
  const auto used = [&] {
    std::uint64_t bytes = 0;
    for (const TempDir* dir : dirs) bytes += UsedBytes(dir->path());
    return bytes;
  };
  const std::uint64_t before = used();
  Worker sender("sender", sending);
  Worker receiver("receiver", receiving);

  // A view, unread messages, a ticket, and segments that are still inside the handoff socket.
  sender.Deliver(receiver.address(), {.count = 3});
  EXPECT_EQ(receiver.Hold(), path());
  sender.Run([](Self& self) { self->Put({PatternTensor(kMiB, 0)}); });
  receiver.Stop();
  sender.Send(receiver.address(), {.size = 8 * kMiB, .count = 4});
  EXPECT_GE(used(), before + 36 * kMiB);

  sender.Kill();
  receiver.Kill();
  EXPECT_TRUE(Eventually([&] { return used() == before; })) << used();
}

}  // namespace
}  // namespace tensorferry::testing
