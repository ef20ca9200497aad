#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>

#include "tensorferry/config.h"

// Skips the test for want of a privilege. In CI, which has them all, it fails instead.
#define REQUIRE_PRIVILEGE(available, what)                                \
  if (!(available)) {                                                     \
    if (::tensorferry::testing::InCi()) FAIL() << "CI cannot " << (what); \
    GTEST_SKIP() << "this user cannot " << (what);                        \
  }                                                                       \
  static_assert(true)

namespace tensorferry::testing {

bool InCi();

// Waits until `condition` holds. False if it has not within `limit`.
bool Eventually(const std::function<bool()>& condition, Duration limit = std::chrono::seconds(30));

// Moves this process into a mount namespace of its own, so that its mounts go when it does. False
// without the privilege. Call it before starting threads.
bool CanMount();

// Bytes in use on the file system that holds `path`, as df counts them.
std::uint64_t UsedBytes(const std::string& path);

// A fresh directory under `parent`, removed with its contents.
class TempDir {
 public:
  explicit TempDir(const std::string& parent = "/var/tmp");
  ~TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;

  const std::string& path() const { return path_; }

  // Mounts a tmpfs of `bytes` here. Needs CanMount.
  void MountTmpfs(std::uint64_t bytes);

 private:
  std::string path_;
  bool mounted_ = false;
};

// A node of its own: endpoints made from config() see each other and nobody else.
struct Sandbox {
  TempDir shm{"/dev/shm"};
  TempDir spill;

  Config config() const;
};

}  // namespace tensorferry::testing
