#pragma once

#include <cstdint>

#include "memory/arena/segment_directory.h"
#include "memory/limits/allowance.h"
#include "memory/limits/claim_table.h"
#include "memory/limits/memory_limits.h"
#include "tensorferry/config.h"

// How large an arena and its segments may be.
namespace tensorferry::memory {

inline constexpr std::uint64_t kLargestAutoArena = 8 * kGiB;

// Records an explicit arena.max, or throws ConfigError with the figures and the fix.
void Claim(std::uint64_t bytes, bool overcommit, const SegmentDirectory& shm,
           const MemoryLimits& limits, ClaimTable& claims);

// Advice on making shm_dir large enough for `bytes`.
std::string HowToEnlargeShm(std::uint64_t bytes);

// The most that an `auto` arena may map beside `others`.
Allowance AutoShare(const SegmentDirectory& shm, const ClaimTable::Totals& others);

// The size of the next segment, for requests of `need` bytes. Segments start small and double the
// `mapped` bytes, up to `largest`; a larger request gets one of its own. `room`, in whole pages,
// must cover `need`.
std::uint64_t NextSegmentSize(std::uint64_t need, std::uint64_t mapped, std::uint64_t largest,
                              std::uint64_t room);

// What `pin.max` comes to. Throws ConfigError for an unusable shm_dir.
std::uint64_t PinBudget(const Config& config);

}  // namespace tensorferry::memory
