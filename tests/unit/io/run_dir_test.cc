#include "io/run_dir.h"

#include <gmock/gmock.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <csignal>
#include <filesystem>

#include "support/child.h"
#include "support/errors.h"
#include "support/sandbox.h"

namespace tensorferry::io {
namespace {

using testing::ExitCodeOfChild;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;

constexpr uid_t kNobody = 65534;

class RunDirTest : public ::testing::Test {
 protected:
  std::string Refusal() const {
    return testing::Refusal([&] { const RunDir dir(config_); });
  }

  void Touch(const std::string& file) const { std::ofstream(config_.run_dir + "/" + file).close(); }

  // A process that takes `stem`, makes a file and is killed.
  void DieOwning(const std::string& stem) const {
    ASSERT_EQ(ExitCodeOfChild([&] {
                const RunDir dir(config_);
                const auto lease = dir.Acquire(stem);
                Touch(stem + ".socket");
                return ::raise(SIGKILL);
              }),
              -SIGKILL);
  }

  testing::TempDir parent_;
  Config config_{.run_dir = parent_.path() + "/run"};
};

TEST_F(RunDirTest, DefaultsToAPrivateDirectoryInShmDir) {
  const RunDir dir(Config{.shm_dir = parent_.path()});
  EXPECT_EQ(dir.path(), parent_.path() + "/tensorferry-" + std::to_string(::geteuid()));
  EXPECT_EQ(std::filesystem::status(dir.path()).permissions(), std::filesystem::perms::owner_all);
}

TEST_F(RunDirTest, RefusesAMissingParentAndAFile) {
  std::ofstream(config_.run_dir).close();
  EXPECT_THAT(Refusal(), HasSubstr("ENOTDIR"));
  config_.run_dir = parent_.path() + "/absent/run";
  EXPECT_THAT(Refusal(), HasSubstr("ENOENT"));
}

TEST_F(RunDirTest, RefusesAModeThatLetsOthersIn) {
  std::filesystem::create_directory(config_.run_dir);
  ASSERT_EQ(::chmod(config_.run_dir.c_str(), 0750), 0);
  EXPECT_THAT(Refusal(), HasSubstr("mode 0750"));
}

TEST_F(RunDirTest, RefusesAnotherUsersDirectory) {
  ASSERT_EQ(::mkdir(config_.run_dir.c_str(), 0700), 0);
  REQUIRE_PRIVILEGE(::chown(config_.run_dir.c_str(), kNobody, kNobody) == 0, "give files away");
  EXPECT_THAT(Refusal(), HasSubstr("belongs to user 65534"));
}

TEST_F(RunDirTest, FollowsItsOwnLinksButNotAnotherUsers) {
  const std::string link = parent_.path() + "/link";
  ASSERT_EQ(::mkdir((parent_.path() + "/real").c_str(), 0700), 0);
  std::filesystem::create_directory_symlink("real", link);
  std::filesystem::create_directory_symlink("link", config_.run_dir);
  EXPECT_NO_THROW(RunDir{config_});

  REQUIRE_PRIVILEGE(::lchown(link.c_str(), kNobody, kNobody) == 0, "give files away");
  for (const std::string& path : {parent_.path() + "/run", link, link + "/inner"}) {
    config_.run_dir = path;
    EXPECT_THAT(Refusal(), HasSubstr("a symbolic link that belongs to user 65534")) << path;
  }
  EXPECT_FALSE(std::filesystem::exists(link + "/inner"));
}

TEST_F(RunDirTest, AStemHasOneOwnerAndItsFilesGoWithIt) {
  const RunDir dir(config_);
  auto lease = dir.Acquire("tf-a");
  ASSERT_TRUE(lease);
  Touch("tf-a.socket");
  EXPECT_TRUE(dir.IsLive("tf-a"));
  EXPECT_FALSE(dir.Acquire("tf-a"));
  lease.reset();
  EXPECT_FALSE(dir.IsLive("tf-a"));
  EXPECT_THAT(dir.List(), IsEmpty());
}

TEST_F(RunDirTest, SweepRemovesOnlyWhatTheKilledLeft) {
  const RunDir dir(config_);
  const auto alive = dir.Acquire("tf-ab");
  Touch("tf-ab.socket");
  Touch("notes.lock");
  DieOwning("tf-a");
  ASSERT_EQ(dir.List().size(), 5);
  EXPECT_FALSE(dir.IsLive("tf-a"));
  dir.Sweep();
  EXPECT_THAT(dir.List(), UnorderedElementsAre("tf-ab.lock", "tf-ab.socket", "notes.lock"));
}

TEST_F(RunDirTest, AKilledOwnersStemIsTakenClean) {
  const RunDir dir(config_);
  DieOwning("tf-a");
  const auto lease = dir.Acquire("tf-a");
  ASSERT_TRUE(lease);
  EXPECT_THAT(dir.List(), UnorderedElementsAre("tf-a.lock"));
}

TEST_F(RunDirTest, AForkedChildLeavesTheLeaseAlone) {
  const RunDir dir(config_);
  auto lease = dir.Acquire("tf-a");
  EXPECT_EQ(ExitCodeOfChild([&] {
              lease.reset();
              return 0;
            }),
            0);
  EXPECT_TRUE(dir.IsLive("tf-a"));
}

TEST_F(RunDirTest, ASocketPathFitsEvenInADeepDirectory) {
  config_.run_dir += std::string(150, 'x');
  const RunDir dir(config_);
  Touch("tf-a.socket");
  EXPECT_LT(dir.SocketPath("tf-a.socket").size(), sizeof(sockaddr_un::sun_path));
  EXPECT_TRUE(std::filesystem::exists(dir.SocketPath("tf-a.socket")));
}

TEST_F(RunDirTest, WorksOnAFullTmpfs) {
  REQUIRE_PRIVILEGE(testing::CanMount(), "mount");
  parent_.MountTmpfs(64 * kKiB);
  std::ofstream(parent_.path() + "/filler") << std::string(kMiB, 'x');
  ASSERT_EQ(testing::UsedBytes(parent_.path()), 64 * kKiB);
  const RunDir dir(config_);
  EXPECT_TRUE(dir.Acquire("tf-a"));
}

}  // namespace
}  // namespace tensorferry::io
