#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/mutex.h"
#include "io/run_dir.h"
#include "memory/arena/arena.h"
#include "memory/heap.h"
#include "memory/limits/memory_limits.h"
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
  bool HasSpillArena();
  void SetOnPinned(OnPinned on_pinned) { on_pinned_ = std::move(on_pinned); }
  void Warm();
  Stats stats();
  Survey TakeSurvey(std::size_t slots);
  void Close();

 private:
  struct LiveSlot {
    base::Time time;
    const Slot* slot;
  };
  using LiveSlots = std::pmr::list<LiveSlot>;

  enum class Step : std::uint8_t {
    kPlaced,
    kGrowing,
    kDelayed,  // By spill.after.
    kFull,
    kNeedsHeadroom,
  };

  // What a slot must give back.
  struct Reservation {
    Tier tier = Tier::kHeap;
    std::uint64_t bytes = 0;  // Rounded up to kSlotAlignment.
    Allocator::Allocation allocation;
    LiveSlots::iterator entry;
  };
  class HeldSlot;

  // One call of Reserve.
  struct Attempt {
    const Request& request;
    base::Time start;
    base::Time now;
    base::Time measure_after;  // Older measurements of free space are repeated.
    base::Time polled_at;      // When on_wait was last due.
    StarvationGuard::Waiter waiter;
    bool interrupted = false;
    std::optional<base::Time> spill_at;
    Shortage shortage = Shortage::kCap;           // Why the arena had no room.
    std::array<const Allowance*, 3> obstacles{};  // By Tier. Valid while the lock is held.
    Reservation reservation;
  };

  TierSet TiersFor(Attempt& attempt) const TF_REQUIRES(mutex_);
  void Place(base::MutexLock& lock, Attempt& attempt) TF_REQUIRES(mutex_);
  Step TryTiers(Attempt& attempt) TF_REQUIRES(mutex_);
  Step Try(Tier tier, Attempt& attempt) TF_REQUIRES(mutex_);
  void Wait(base::MutexLock& lock, Attempt& attempt, Step step) TF_REQUIRES(mutex_);
  void Release(const Reservation& reservation);
  Arena& ArenaOf(Tier tier) TF_REQUIRES(mutex_) { return tier == Tier::kArena ? arena_ : *spill_; }
  std::vector<Arena*> Arenas() TF_REQUIRES(mutex_);
  const Allowance& CeilingOf(Tier tier) const TF_REQUIRES(mutex_);

  // Warnings and errors.
  void NoteFullArena(Attempt& attempt) TF_REQUIRES(mutex_);
  std::string DescribeObstacles(const Attempt& attempt) const TF_REQUIRES(mutex_);
  [[noreturn]] void FailAsTooLarge(const Attempt& attempt) const TF_REQUIRES(mutex_);
  [[noreturn]] void FailAtDeadline(const Attempt& attempt, Step step) const TF_REQUIRES(mutex_);

  const std::string subject_;  // "endpoint 'name'"
  const bool strict_;
  const Duration spill_after_;
  const MemoryLimits limits_;
  OnPinned on_pinned_;
  Allowance no_spill_;  // Why there is no spill arena.
  const Allowance others_priority_{0, Shortage::kCap,
                                   "the priority of a request that has waited longer"};

  // The one lock over all the tiers. Nothing slow is done under it.
  base::Mutex mutex_;
  std::condition_variable room_changed_;
  Arena arena_ TF_GUARDED_BY(mutex_);
  std::optional<Arena> spill_ TF_GUARDED_BY(mutex_);
  Heap heap_ TF_GUARDED_BY(mutex_);
  StarvationGuard starvation_guard_ TF_GUARDED_BY(mutex_);
  bool closed_ TF_GUARDED_BY(mutex_) = false;
  std::once_flag close_once_;

  std::pmr::unsynchronized_pool_resource nodes_ TF_GUARDED_BY(mutex_);
  LiveSlots live_slots_ TF_GUARDED_BY(mutex_){&nodes_};  // Oldest first.
  std::array<std::uint64_t, kShortageNames.size()> spills_ TF_GUARDED_BY(mutex_){};
  std::array<std::optional<base::Time>, kShortageNames.size()> warned_ TF_GUARDED_BY(mutex_);
  std::uint64_t spilled_bytes_ TF_GUARDED_BY(mutex_) = 0;
  Duration waited_ TF_GUARDED_BY(mutex_){0};
};

}  // namespace tensorferry::memory
