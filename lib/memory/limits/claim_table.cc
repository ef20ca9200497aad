#include "memory/limits/claim_table.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <thread>
#include <utility>

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "io/kernel_files.h"
#include "memory/sizes.h"

namespace tensorferry::memory {
namespace {

constexpr Duration kLockWait = std::chrono::seconds(1);
constexpr Duration kLockPoll = std::chrono::microseconds(500);

}  // namespace

// The lock is on the directory itself, which leaves no file behind.
ClaimTable::Lock::Lock(ClaimTable& claims)
    : dir_(io::Fd::Open([&] {
        return ::openat(claims.run_dir_.fd(), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
      })) {
  const base::Time deadline = base::Clock::now() + kLockWait;
  while (::flock(dir_.get(), LOCK_EX | LOCK_NB) != 0) {
    // A stopped holder costs one wait, not one for each segment.
    if (errno != EWOULDBLOCK || claims.lock_is_stuck_) return;
    if (base::Clock::now() >= deadline) {
      claims.lock_is_stuck_ = true;
      base::Log(LogLevel::kWarning,
                "another process, perhaps a stopped one, has held the lock on run_dir {} for {}. "
                "Going on without it",
                base::Quote(claims.run_dir_.path()), base::FormatDuration(kLockWait));
      return;
    }
    std::this_thread::sleep_for(kLockPoll);
  }
  claims.lock_is_stuck_ = false;
}

// Closing is not enough while a child between fork and exec shares the descriptor.
ClaimTable::Lock::~Lock() { ::flock(dir_.get(), LOCK_UN); }

ClaimTable::ClaimTable(const io::RunDir& run_dir, std::string stem, std::uint64_t device)
    : run_dir_(run_dir), stem_(std::move(stem)), device_(device) {}

ClaimTable::~ClaimTable() {
  if (!entry_.empty()) run_dir_.RemoveMarker(entry_);
}

ClaimTable::Totals ClaimTable::Others() const {
  Totals totals;
  for (const Kind kind : {Kind::kClaim, Kind::kAuto}) {
    const std::string suffix = Suffix(kind);
    std::uint64_t& sum = kind == Kind::kClaim ? totals.claimed_bytes : totals.auto_bytes;
    for (const std::string& file : run_dir_.List()) {
      const std::size_t at = file.rfind(suffix);
      if (at == std::string::npos || file == entry_) continue;
      const auto bytes = io::LeadingNumber(std::string_view(file).substr(at + suffix.size()));
      if (!bytes || !run_dir_.IsLive(file.substr(0, at))) continue;
      sum += std::min(*bytes, kUnlimited - sum);
      if (kind == Kind::kClaim) ++totals.claimants;
    }
  }
  return totals;
}

void ClaimTable::Record(Kind kind, std::uint64_t bytes) {
  std::string entry = fmt::format("{}{}{}", stem_, Suffix(kind), bytes);
  if (run_dir_.PutMarker(entry, entry_)) {
    entry_ = std::move(entry);
    return;
  }
  const int error = errno;
  static base::RateLimit rate(std::chrono::minutes(1));
  if (!rate.Allow()) return;
  base::Log(LogLevel::kWarning,
            "cannot record an arena of {} in run_dir {}: {}. Other endpoints will not allow for it",
            base::FormatBytes(bytes), base::Quote(run_dir_.path()), base::FormatErrno(error));
}

std::string ClaimTable::Suffix(Kind kind) const {
  return fmt::format(".{}-{}-", kind == Kind::kClaim ? "claim" : "auto", device_);
}

}  // namespace tensorferry::memory
