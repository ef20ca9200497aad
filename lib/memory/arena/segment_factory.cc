#include "memory/arena/segment_factory.h"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/text.h"
#include "memory/heap.h"
#include "memory/limits/sizing.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {
namespace {

// A spill segment's blocks are wasted until they are written, and are quick to get.
constexpr std::uint64_t kLargestSpillSegment = 64 * kMiB;

// Blocks are reserved in steps, so that Close, and memory that others take meanwhile, are noticed.
constexpr std::uint64_t kStepBytes = 4 * kMiB;

}  // namespace

SegmentFactory::SegmentFactory(Tier tier, const Config& config, const MemoryLimits& limits,
                               const io::RunDir& run_dir, std::string stem,
                               const OnPinned& on_pinned)
    : tier_(tier),
      limits_(limits),
      directory_(tier == Tier::kArena ? SegmentDirectory("shm_dir", config.shm_dir)
                                      : SegmentDirectory("spill_dir", config.spill_dir)),
      claims_(run_dir, std::move(stem), directory_.device()),
      is_auto_(tier == Tier::kArena && !config.arena_max),
      takes_memory_(tier == Tier::kArena || directory_.in_memory()),
      pin_max_(PinBudget(config)),
      on_pinned_(on_pinned),
      largest_segment_(std::max(RoundDown(config.arena_segment, PageSize()), PageSize())) {
  if (tier == Tier::kSpill) {
    largest_segment_ = std::min(largest_segment_, kLargestSpillSegment);
    ceiling_ = SettingAllowance("spill.max", config.spill_max);
  } else if (config.arena_max) {
    Claim(*config.arena_max, config.arena_overcommit, directory_, limits_, claims_);
    ceiling_ = SettingAllowance("arena.max", *config.arena_max);
  } else {
    ceiling_ = AutoShare(directory_, {});
  }
  cap_ = is_auto_ ? AutoShare(directory_, claims_.Others()).bytes : ceiling_.bytes;

  const std::uint64_t size = directory_.space().size;
  ceiling_.Narrow(
      {size, Shortage::kShmFull,
       fmt::format("the size of {} ({})", directory_.description(), base::FormatBytes(size))});
  if (takes_memory_) ceiling_.Narrow(limits_.Ceiling());
  ceiling_.bytes = RoundDown(ceiling_.bytes, PageSize());
}

SegmentFactory::Result SegmentFactory::Make(const Growth& growth,
                                            const std::atomic<bool>& abandon) {
  std::optional<ClaimTable::Lock> lock;
  if (takes_memory_) lock.emplace(claims_);
  Allowance allowance = SharedAllowance(growth.mapped);
  const std::uint64_t outside = allowance.bytes;
  allowance.Narrow({Minus(ceiling_.bytes, growth.mapped), ceiling_.shortage, ceiling_.limit});
  allowance.bytes = RoundDown(allowance.bytes, PageSize());
  const std::uint64_t least = WholePages(growth.need);
  if (allowance.bytes < least) return {.allowance = allowance};
  const std::uint64_t size =
      NextSegmentSize(growth.need, growth.mapped, largest_segment_, allowance.bytes);
  if (growth.ahead && size > outside / 2) return {.allowance = allowance};

  if (is_auto_) claims_.Record(ClaimTable::Kind::kAuto, growth.mapped + size);
  // Only when room is scarce must other processes wait until our new pages have been counted.
  if (size <= outside / 16) lock.reset();
  Result result = Create(size, abandon);
  // Quotas, and other programs, can leave less than there seemed to be.
  if (!result.segment && !growth.ahead && size > least) result = Create(least, abandon);
  lock.reset();

  const std::uint64_t made = result.segment ? result.segment->size() : 0;
  if (made != size) Shrunk(growth.mapped + made);
  if (result.segment && tier_ == Tier::kArena)
    result.segment->PinOwn(pin_max_, on_pinned_, abandon);
  return result;
}

void SegmentFactory::Shrunk(std::uint64_t mapped) {
  if (!is_auto_) return;
  const ClaimTable::Lock lock(claims_);
  claims_.Record(ClaimTable::Kind::kAuto, mapped);
}

// What is left of the things that we share with other processes.
Allowance SegmentFactory::SharedAllowance(std::uint64_t mapped) {
  Allowance allowance;
  if (is_auto_) {
    allowance = AutoShare(directory_, claims_.Others());
    cap_ = std::max(allowance.bytes, mapped);
    allowance.bytes = Minus(allowance.bytes, mapped);
  }
  const SegmentDirectory::Space space = directory_.space();
  allowance.Narrow({space.free, Shortage::kShmFull,
                    fmt::format("the free space of {} ({} of {})", directory_.description(),
                                base::FormatBytes(space.free), base::FormatBytes(space.size))});
  allowance.Narrow(MemoryAllowance());
  return allowance;
}

Allowance SegmentFactory::MemoryAllowance() const {
  return takes_memory_ ? HeadroomBesideHeap(limits_) : Allowance();
}

SegmentFactory::Result SegmentFactory::Create(std::uint64_t size,
                                              const std::atomic<bool>& abandon) const {
  const auto failure = [&](int error) {
    return Allowance{
        0, Shortage::kShmFull,
        fmt::format("{}, where making a segment of {} failed with {}", directory_.description(),
                    base::FormatBytes(size), base::FormatErrno(error))};
  };
  io::Fd file = directory_.MakeFile();
  if (!file) return {.allowance = failure(errno)};
  std::shared_ptr<Segment> segment;
  try {
    segment = Segment::Own(std::move(file), size, tier_);
  } catch (const Exhausted& error) {
    return {
        .allowance = {0, Shortage::kShmFull, fmt::format("the address space ({})", error.what())}};
  }
  for (std::uint64_t done = 0; done < size; done += kStepBytes) {
    // At a cgroup's limit fallocate does not fail: the process is killed.
    Allowance allowance = done == 0 ? Allowance() : MemoryAllowance();
    if (allowance.bytes > 0) {
      const int error = abandon
                            ? ECANCELED
                            : ReserveBlocks(segment->fd(), done, std::min(kStepBytes, size - done));
      if (error == 0) continue;
      allowance = failure(error);
    }
    segment->Discard();
    allowance.bytes = done;
    return {.allowance = allowance};
  }
  return {.segment = segment};
}

}  // namespace tensorferry::memory
