#include "transport/name_guard.h"

#include <fcntl.h>
#include <xxhash.h>

#include <filesystem>
#include <thread>

#include "base/clock.h"

namespace tensorferry::transport {
namespace {

constexpr Duration kTimeToRestore = std::chrono::seconds(5);

off_t ByteOf(const io::RunDir& run_dir, const std::string& name_stem) {
  const std::string file = (std::filesystem::path(run_dir.path()) / name_stem).lexically_normal();
  return static_cast<off_t>(XXH3_64bits(file.data(), file.size()) >> 2U);
}

}  // namespace

NameGuard::NameGuard(const io::RunDir& run_dir, const std::string& name_stem)
    : parent_(io::Fd::Open(
          [&] { return ::openat(run_dir.fd(), "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC); })),
      byte_(ByteOf(run_dir, name_stem)) {
  const base::Time deadline = base::Clock::now() + kTimeToRestore;
  while (IsHeldByAnother() && !run_dir.IsLive(name_stem) && base::Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

void NameGuard::Hold() const {
  struct flock range = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = byte_, .l_len = 1};
  ::fcntl(parent_.get(), F_OFD_SETLK, &range);
}

bool NameGuard::IsHeldByAnother() const {
  struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte_, .l_len = 1};
  return ::fcntl(parent_.get(), F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

}  // namespace tensorferry::transport
