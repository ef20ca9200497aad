#include "support/sandbox.h"

#include <sched.h>
#include <sys/mount.h>
#include <sys/statvfs.h>

#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <thread>

#include "base/clock.h"

namespace tensorferry::testing {
namespace {

void Require(bool succeeded, const std::string& what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

}  // namespace

bool InCi() {
  const char* value = std::getenv("CI");
  return value != nullptr && std::string(value) == "true";
}

bool Eventually(const std::function<bool()>& condition, Duration limit) {
  const base::Time deadline = base::Clock::now() + limit;
  while (!condition()) {
    if (base::Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

bool CanMount() {
  static const bool can = ::unshare(CLONE_NEWNS) == 0 &&
                          ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0;
  return can;
}

std::uint64_t UsedBytes(const std::string& path) {
  struct statvfs info {};
  Require(::statvfs(path.c_str(), &info) == 0, "statvfs " + path);
  return (info.f_blocks - info.f_bfree) * info.f_frsize;
}

TempDir::TempDir(const std::string& parent) : path_(parent + "/tensorferry-test-XXXXXX") {
  Require(::mkdtemp(path_.data()) != nullptr, "mkdtemp " + path_);
}

TempDir::~TempDir() {
  if (mounted_) ::umount2(path_.c_str(), MNT_DETACH);
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void TempDir::MountTmpfs(std::uint64_t bytes) {
  const std::string options = "mode=1777,size=" + std::to_string(bytes);
  Require(CanMount() && ::mount("tmpfs", path_.c_str(), "tmpfs", 0, options.c_str()) == 0,
          "mount " + path_);
  mounted_ = true;
}

Config Sandbox::config() const {
  Config config;
  config.shm_dir = shm.path();
  config.spill_dir = spill.path();
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (const char* spin = std::getenv("TEST_RING_SPIN")) {
    config.lane = Lane::kRing;
    config.Set("spin", spin);
  }
  return config;
}

}  // namespace tensorferry::testing
