#include <filesystem>
#include <fstream>

#include "io/kernel_files.h"
#include "memory/limits/memory_limits.h"
#include "support/sanitizers.h"
#include "unit/memory/fixture.h"

namespace tensorferry::memory {
namespace {

using namespace std::chrono_literals;

std::string Mib(std::uint64_t count) { return std::to_string(count * kMiB) + "\n"; }

// A tree of files in the place of /proc and /sys.
class CgroupFiles : public ::testing::Test {
 protected:
  void Write(const std::string& path, const std::string& text) const {
    const std::filesystem::path file = root.path() + path;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file) << text;
  }

  MemoryLimits Limits() const { return MemoryLimits(root.path()); }

  testing::TempDir root;
};

TEST_F(CgroupFiles, V2TakesTheTightestOfEveryEnclosingLimit) {
  Write("/proc/self/cgroup", "0::/pod/app/leaf\n");
  Write("/proc/self/mountinfo",
        "20 1 8:1 / / rw - ext4 /dev/sda rw\n"
        "30 20 0:26 / /c\\040g rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n");
  Write("/c g/pod/memory.max", Mib(1000));
  Write("/c g/pod/memory.current", Mib(900));
  Write("/c g/pod/memory.stat", "file " + Mib(800) + "inactive_file " + Mib(200) + "active_file " +
                                    Mib(100) + "file_dirty " + Mib(30) + "file_writeback " +
                                    Mib(20));
  Write("/c g/pod/app/memory.max", Mib(800));
  Write("/c g/pod/app/memory.current", Mib(100));
  Write("/c g/pod/app/leaf/memory.max", "max\n");
  EXPECT_EQ(Limits().Limit().bytes, 800 * kMiB);
  const Allowance room = Limits().Headroom();
  EXPECT_EQ(room.bytes, (1000 - 250 - (900 - 250)) * kMiB);
  EXPECT_EQ(room.shortage, Shortage::kCgroup);
  EXPECT_TRUE(Mentions(room.limit, {"1000 MiB", "/c g/pod'"}));

  Write("/c g/pod/app/leaf/memory.high", Mib(40));
  EXPECT_EQ(Limits().Headroom().bytes, 30 * kMiB);
  EXPECT_EQ(Limits().Limit().bytes, 800 * kMiB);
}

TEST_F(CgroupFiles, V1InAContainerSeesTheLimitAboveItsMount) {
  Write("/proc/self/cgroup", "5:cpu:/\n4:blkio,memory:/docker/a:b/job\n0::/\n");
  Write("/proc/self/mountinfo",
        "30 20 0:26 / /unified rw - cgroup2 cgroup2 rw\n"
        "31 20 0:27 / /cpu rw - cgroup cgroup rw,cpu\n"
        "32 20 0:28 /docker/a:b /memory rw - cgroup cgroup rw,blkio,memory\n");
  Write("/memory/memory.limit_in_bytes", "9223372036854771712\n");
  Write("/memory/memory.usage_in_bytes", Mib(300));
  Write("/memory/memory.stat", "inactive_file 0\nhierarchical_memory_limit " + Mib(400) +
                                   "total_inactive_file " + Mib(100) + "total_dirty " + Mib(10));
  EXPECT_EQ(Limits().Limit().bytes, 400 * kMiB);
  EXPECT_EQ(Limits().Headroom().bytes, 90 * kMiB);
  Write("/memory/job/memory.limit_in_bytes", Mib(100));
  Write("/memory/job/memory.usage_in_bytes", Mib(99));
  EXPECT_EQ(Limits().Limit().bytes, 100 * kMiB);
  EXPECT_EQ(Limits().Headroom().bytes, 0U);
}

TEST_F(CgroupFiles, WithoutCgroupsOnlyTheMachineBounds) {
  EXPECT_EQ(Limits().Headroom().bytes, kUnlimited);
  Write("/proc/self/cgroup", "nonsense\n\n:\n");
  Write("/proc/meminfo", "MemTotal:       16777216 kB\nMemFree: 1 kB\nMemAvailable:  3145728 kB\n");
  EXPECT_EQ(Limits().Limit().bytes, kUnlimited);
  EXPECT_EQ(Limits().Headroom().bytes, 2 * kGiB);
  EXPECT_TRUE(Mentions(Limits().Headroom().limit, {"machine's 16 GiB"}));
}

// A real memory cgroup of 256 MiB, below our own.
class RealCgroup : public ::testing::Test {
 protected:
  void SetUp() override { REQUIRE_PRIVILEGE(cgroup_.made(), "make a memory cgroup"); }

  void Inside(const std::function<void()>& body) const {
    InChild([&] {
      cgroup_.Join();
      body();
    });
  }

  testing::Sandbox sandbox;
  Config config = sandbox.config();

 private:
  testing::MemoryCgroup cgroup_{256 * kMiB};
};

TEST_F(RealCgroup, AClaimAboveTheLimitIsRefused) {
  config.arena_max = 300 * kMiB;
  Inside([&] {
    EXPECT_TRUE(Mentions(Thrown<ConfigError>([&] { const Stager stager(config); }),
                         {"300 MiB", "256 MiB", "--memory", "resources.limits.memory"}));
  });
}

// ThreadSanitizer's shadow of the bytes written is several times the limit.
#ifndef UNDER_THREAD_SANITIZER
TEST_F(RealCgroup, AGibibyteIsHeldWithoutAnOomKill) {
  for (const int count : {64, 1}) {
    Inside([&] {
      const Warnings warnings;
      Stager stager(config);
      for (const auto& slot : stager.PutMany(count, kGiB / count)) EXPECT_TRUE(Intact(*slot));
      EXPECT_GT(stager.Spills("cgroup"), 0U);
      EXPECT_EQ(warnings.Count({"256 MiB memory limit of cgroup"}), 1);
    });
  }
}

TEST_F(RealCgroup, ATmpfsSpillDirAndTheHeapCountAsMemory) {
  config.spill_dir = config.shm_dir;
  config.arena_max = 32 * kMiB;
  config.heap_max = kGiB;
  for (const bool spill : {true, false}) {
    Inside([&] {
      Stager stager(config);
      Slots held;
      const std::string error = Thrown<Exhausted>([&] {
        for (;;) {
          held.push_back(stager.Within(1s, 8 * kMiB, {.spill = spill}));
          std::fill_n(held.back()->data, 8 * kMiB, std::byte{1});
        }
      });
      EXPECT_TRUE(Mentions(error, {"256 MiB memory limit of cgroup"}));
      EXPECT_GT(held.size(), 4U);
    });
  }
}
#endif

}  // namespace
}  // namespace tensorferry::memory
