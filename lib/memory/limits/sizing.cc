#include "memory/limits/sizing.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <string>

#include "base/log.h"
#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {
namespace {

using base::FormatBytes;

constexpr std::uint64_t kFirstSegment = 4 * kMiB;

std::uint64_t Mebibytes(std::uint64_t bytes) { return bytes / kMiB + (bytes % kMiB != 0 ? 1 : 0); }

}  // namespace

std::string HowToEnlargeShm(std::uint64_t bytes) {
  return fmt::format(
      "enlarge shm_dir: with Docker, --shm-size={0}m; in Kubernetes, mount an emptyDir there with "
      "medium: Memory and sizeLimit: {0}Mi",
      Mebibytes(bytes));
}

void Claim(std::uint64_t bytes, bool overcommit, const SegmentDirectory& shm,
           const MemoryLimits& limits, ClaimTable& claims) {
  const std::uint64_t size = shm.space().size;
  if (bytes > size) {
    throw ConfigError(fmt::format(
        "arena.max is {}, but {} holds only {}. Lower arena.max, set it to auto, or {}",
        FormatBytes(bytes), shm.description(), FormatBytes(size), HowToEnlargeShm(bytes)));
  }
  if (const Allowance cgroup = limits.Limit(); bytes > cgroup.bytes) {
    throw ConfigError(fmt::format(
        "arena.max is {0}, more than {1}, which shared memory counts against. Lower arena.max, set "
        "it to auto, or raise the limit to cover the arena and the process: with Docker, --memory "
        "above {2}m; in Kubernetes, resources.limits.memory above {2}Mi",
        FormatBytes(bytes), cgroup.limit, Mebibytes(bytes)));
  }
  const ClaimTable::Lock lock(claims);
  const ClaimTable::Totals others = claims.Others();
  if (const std::uint64_t total = others.claimed_bytes + bytes; size < kUnlimited && total > size) {
    const std::string figures = fmt::format(
        "arena.max is {} and {} other live endpoint{} claimed {}, together {}, but {} holds only "
        "{}",
        FormatBytes(bytes), others.claimants, others.claimants == 1 ? " has" : "s have",
        FormatBytes(others.claimed_bytes), FormatBytes(total), shm.description(),
        FormatBytes(size));
    if (!overcommit) {
      throw ConfigError(fmt::format("{}. Lower arena.max, set arena.overcommit to true, or {}",
                                    figures, HowToEnlargeShm(total)));
    }
    base::Log(LogLevel::kWarning, "{}. Starting, as arena.overcommit allows", figures);
  }
  claims.Record(ClaimTable::Kind::kClaim, bytes);
}

std::uint64_t PinBudget(const Config& config) {
  if (config.pin_max != kPinAll) return config.pin_max;
  return SegmentDirectory("shm_dir", config.shm_dir).space().size;
}

Allowance AutoShare(const SegmentDirectory& shm, const ClaimTable::Totals& others) {
  const std::uint64_t shared = Minus(shm.space().size, others.claimed_bytes) / 2;
  Allowance share{kLargestAutoArena, Shortage::kCap,
                  fmt::format("arena.max (auto: at most {})", FormatBytes(kLargestAutoArena))};
  share.Narrow(
      {Minus(shared, others.auto_bytes), Shortage::kCap,
       fmt::format("arena.max (auto: {}, half of the unclaimed space of {}, of which other "
                   "endpoints have {})",
                   FormatBytes(shared), shm.description(), FormatBytes(others.auto_bytes))});
  return share;
}

std::uint64_t NextSegmentSize(std::uint64_t need, std::uint64_t mapped, std::uint64_t largest,
                              std::uint64_t room) {
  if (need > largest) {
    // Up to an eighth of slack lets the next, slightly larger message reuse it.
    const std::uint64_t roomy = RoundUp(need, std::max(std::bit_floor(need) / 8, PageSize()));
    return roomy <= room / 2 ? roomy : WholePages(need);
  }
  // A multiple of the request, so that messages of one size can fill the arena to its cap.
  const std::uint64_t wish = std::min({std::max(mapped, kFirstSegment), largest, room});
  return WholePages(std::max(RoundDown(wish, need), need));
}

}  // namespace tensorferry::memory
