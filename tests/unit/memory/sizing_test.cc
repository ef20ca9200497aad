#include <sched.h>
#include <sys/mount.h>
#include <sys/wait.h>

#include <csignal>

#include "memory/limits/claim_table.h"
#include "unit/memory/fixture.h"

namespace tensorferry::memory {
namespace {

class SizingTest : public SmallNode {
 protected:
  Config WithMax(std::uint64_t bytes) const {
    Config claiming = config;
    claiming.arena_max = bytes;
    return claiming;
  }

  static std::string Refusal(const Config& config) {
    return Thrown<ConfigError>([&] { const Stager stager(config); });
  }

  // Another process, stopped while it has an endpoint that holds `bytes`.
  static std::unique_ptr<Child> Neighbour(const Config& config, std::uint64_t bytes = 1) {
    auto child = std::make_unique<Child>([&] {
      Stager stager(config);
      const auto held = stager.Put(bytes);
      std::raise(SIGSTOP);
    });
    EXPECT_TRUE(WIFSTOPPED(child->Wait()));
    return child;
  }

  Warnings warnings;
};

TEST_F(SizingTest, AClaimAboveShmDirIsRefusedWithTheFix) {
  Config large = WithMax(kGiB);
  large.arena_overcommit = true;
  EXPECT_TRUE(Mentions(Refusal(large), {"1 GiB", "64 MiB", shm.path(), "Docker", "--shm-size=1024m",
                                        "Kubernetes", "sizeLimit: 1024Mi"}));
}

TEST_F(SizingTest, LiveClaimsAddUpAndDieWithTheirProcess) {
  auto neighbour = Neighbour(WithMax(40 * kMiB));
  EXPECT_TRUE(Mentions(Refusal(WithMax(32 * kMiB)),
                       {"32 MiB", "40 MiB", "72 MiB", "64 MiB", "arena.overcommit"}));
  EXPECT_NO_THROW(Stager(WithMax(24 * kMiB)));

  Config overcommitted = WithMax(32 * kMiB);
  overcommitted.arena_overcommit = true;
  EXPECT_NO_THROW(Stager{overcommitted});
  EXPECT_EQ(warnings.Count({"72 MiB", "arena.overcommit"}), 1);

  neighbour.reset();
  EXPECT_EQ(testing::UsedBytes(shm.path()), 0U);
  EXPECT_NO_THROW(Stager(WithMax(64 * kMiB)));
}

TEST_F(SizingTest, CloseGivesUpTheClaim) {
  Stager first(WithMax(64 * kMiB));
  EXPECT_THROW(Stager(WithMax(kMiB)), ConfigError);
  first->Close();
  EXPECT_NO_THROW(Stager(WithMax(64 * kMiB)));
}

TEST_F(SizingTest, ClaimsOnAnotherFileSystemDoNotCount) {
  config.run_dir = shm.path() + "/run";
  const Stager first(WithMax(64 * kMiB));
  config.shm_dir = spill.path();
  EXPECT_NO_THROW(Stager(WithMax(64 * kMiB)));
}

TEST_F(SizingTest, AutoEndpointsShareHalfOfWhatIsUnclaimed) {
  const auto claimant = Neighbour(WithMax(16 * kMiB));
  config.arena_segment = kMiB;
  auto sharer = Neighbour(config, 16 * kMiB);
  Stager stager(config);
  EXPECT_EQ(stager->stats().arena_limit_bytes, 8 * kMiB);
  const auto held = stager.Put(8 * kMiB);
  EXPECT_EQ(held->tier, Tier::kArena);
  EXPECT_EQ(stager.Put(kMiB)->tier, Tier::kSpill);
  EXPECT_EQ(stager.Spills("cap"), 1U);
  sharer.reset();
  EXPECT_TRUE(Eventually([&] { return stager.Put(16 * kMiB)->tier == Tier::kArena; }));
  EXPECT_EQ(stager->stats().arena_limit_bytes, 24 * kMiB);
}

TEST_F(SizingTest, RetiringReturnsTheShare) {
  config.arena_idle = Duration(0);
  Stager first(config);
  first.Put(32 * kMiB);
  EXPECT_TRUE(Eventually([&] { return Stager(config)->stats().arena_limit_bytes == 32 * kMiB; }));
}

TEST_F(SizingTest, AFullShmDirStillStartsAndRecordsClaims) {
  const Hog hog(shm.path());
  const Stager claimant(WithMax(40 * kMiB));
  EXPECT_THROW(Stager(WithMax(40 * kMiB)), ConfigError);
  EXPECT_EQ(Stager(config).Put(kMiB)->tier, Tier::kSpill);
}

TEST_F(SizingTest, TheDefaultsCarryAMessageLargerThanShmDir) {
  const testing::TempDir disk;
  config.spill_dir = disk.path();
  EXPECT_TRUE(Intact(*Stager(config).Put(300 * kMiB)));
}

TEST_F(SizingTest, ATmpfsWithoutASizeIsUnlimited) {
  testing::TempDir unlimited;
  unlimited.MountTmpfs(0);
  config.shm_dir = unlimited.path();
  EXPECT_EQ(Stager(WithMax(128 * kMiB)).Put(kMiB)->tier, Tier::kArena);
  EXPECT_EQ(Stager(config)->stats().arena_limit_bytes, 8 * kGiB);
}

TEST_F(SizingTest, AStoppedHolderOfTheLockStopsNobody) {
  Child holder([&] {
    const io::RunDir run_dir(config);
    ClaimTable claims(run_dir, "tf-holder", 0);
    const ClaimTable::Lock lock(claims);
    std::raise(SIGSTOP);
  });
  ASSERT_TRUE(WIFSTOPPED(holder.Wait()));
  Stager stager(WithMax(32 * kMiB));
  for (const auto& slot : stager.PutMany(4, 8 * kMiB)) EXPECT_EQ(slot->tier, Tier::kArena);
  EXPECT_EQ(warnings.Count({"lock on run_dir"}), 1);
}

TEST_F(SizingTest, UnusableDirectoriesAreNamed) {
  config.run_dir = shm.path() + "/run";
  Config missing = config;
  missing.shm_dir += "/missing";
  EXPECT_TRUE(Mentions(Refusal(missing), {"shm_dir", missing.shm_dir, "ENOENT"}));
  ASSERT_EQ(::mount(nullptr, spill.path().c_str(), nullptr, MS_REMOUNT | MS_RDONLY, nullptr), 0);
  EXPECT_TRUE(Mentions(Refusal(config), {"spill_dir", spill.path(), "EROFS"}));
  config.spill_max = 0;
  EXPECT_NO_THROW(Stager{config});
}

TEST(DefaultSpillDir, IsDoneWithoutWhenItIsReadOnly) {
  REQUIRE_PRIVILEGE(testing::CanMount(), "mount a tmpfs");
  const testing::TempDir shm("/dev/shm");
  InChild([&] {
    Config config;
    config.shm_dir = shm.path();
    config.arena_max = kMiB;
    ASSERT_EQ(::unshare(CLONE_NEWNS), 0);
    ASSERT_EQ(::mount("tmpfs", config.spill_dir.c_str(), "tmpfs", MS_RDONLY, nullptr), 0);
    const Warnings warnings;
    Stager stager(config);
    EXPECT_EQ(warnings.Count({"cannot spill", "EROFS"}), 1);
    EXPECT_EQ(stager.Put(2 * kMiB)->tier, Tier::kHeap);
  });
}

TEST(RamFs, WorksWithoutFallocate) {
  REQUIRE_PRIVILEGE(testing::CanMount(), "mount a ramfs");
  const testing::Sandbox sandbox;
  ASSERT_EQ(::mount("ramfs", sandbox.spill.path().c_str(), "ramfs", 0, nullptr), 0);
  EXPECT_TRUE(Intact(*Stager(sandbox.config()).Put(9 * kMiB, {.arena = false, .heap = false})));
  ::umount2(sandbox.spill.path().c_str(), MNT_DETACH);
}

}  // namespace
}  // namespace tensorferry::memory
