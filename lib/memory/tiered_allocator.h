#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <string>

#include "base/clock.h"
#include "io/run_dir.h"
#include "memory/arena/arena.h"
#include "memory/heap.h"
#include "memory/limits/memory_limits.h"
#include "memory/monitor.h"
#include "memory/staging.h"
#include "memory/starvation_guard.h"

namespace tensorferry::memory {

// Chooses a tier for each request, and waits when none has room. It is the part of Staging that
// lives as long as any slot; staging.h has the contracts.
class TieredAllocator : public std::enable_shared_from_this<TieredAllocator> {
 public:
  TieredAllocator(const Config& config, const std::string& name, const io::RunDir& run_dir,
                  const std::string& stem, const Staging::OnRetire& on_retire);

  std::shared_ptr<Slot> Reserve(const Request& request);
  void Warm();
  Stats stats();
  Survey TakeSurvey(std::size_t slots);
  void Close();

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Birth {
    base::Time time;
    const Slot* slot;
  };
  using Births = std::pmr::list<Birth>;

  enum class Step : std::uint8_t {
    kPlaced,
    kGrowing,
    kDelayed,  // By spill.after.
    kFull,
    kNeedsHeadroom,
  };

  // What a slot must give back.
  struct Holding {
    Tier tier = Tier::kHeap;
    std::uint64_t bytes = 0;  // As the books count them.
    Allocator::Allocation allocation;
    Births::iterator birth;
  };
  class HeldSlot;

  // One call of Reserve.
  struct Attempt {
    const Request& request;
    base::Time start;
    base::Time now;
    base::Time round;   // When it last looked afresh at the room outside the process.
    base::Time called;  // When on_wait was last due.
    StarvationGuard::Waiter waiter;
    bool interrupted = false;
    std::optional<base::Time> spill_at;
    Shortage shortage = Shortage::kCap;      // The arena's.
    std::array<const Room*, 3> obstacles{};  // By Tier. They hold while the lock does.
    Holding holding;
  };

  TierSet TiersFor(Attempt& attempt) const;
  void Place(Lock& lock, Attempt& attempt);
  Step Descend(Attempt& attempt);
  Step Try(Tier tier, Attempt& attempt);
  void Wait(Lock& lock, Attempt& attempt, Step step);
  void Release(const Holding& holding);
  Arena& ArenaOf(Tier tier) { return tier == Tier::kArena ? arena_ : *spill_; }
  const Room& CeilingOf(Tier tier) const;

  // In ladder_reports.cc.
  void NoteFullArena(Attempt& attempt);
  std::string DescribeObstacles(const Attempt& attempt) const;
  [[noreturn]] void FailForGood(const Attempt& attempt) const;
  [[noreturn]] void FailAtDeadline(const Attempt& attempt, Step step) const;

  const std::string subject_;  // "endpoint 'name'"
  const bool strict_;
  const Duration spill_after_;
  const MemoryLimits limits_;
  Room no_spill_;  // Why there is no spill arena.
  const Room anothers_turn_{0, Shortage::kCap, "the turn of a request that has waited longer"};

  Monitor monitor_;
  Arena arena_;
  std::optional<Arena> spill_;
  Heap heap_;
  StarvationGuard starvation_guard_;
  bool closed_ = false;
  std::once_flag close_once_;

  std::pmr::unsynchronized_pool_resource nodes_;
  Births births_{&nodes_};  // Of the live slots, oldest first.
  std::array<std::uint64_t, kShortageNames.size()> spills_{};
  std::array<std::optional<base::Time>, kShortageNames.size()> warned_;
  std::uint64_t spilled_bytes_ = 0;
  Duration waited_{0};
};

}  // namespace tensorferry::memory
