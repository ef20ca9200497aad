#include "memory/tiered_allocator.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/check.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {
namespace {

// Spilled bytes are written to disk even after their release, for as long as their file exists.
constexpr Duration kSpillIdle = std::chrono::seconds(1);

constexpr Duration kRound = std::chrono::milliseconds(50);

}  // namespace

class TieredAllocator::HeldSlot : public Slot {
 public:
  HeldSlot() = default;
  HeldSlot(const HeldSlot&) = delete;
  HeldSlot& operator=(const HeldSlot&) = delete;

  ~HeldSlot() {
    if (!allocator_ || fork_stamp_.inherited()) return;
    std::free(heap_block_);
    allocator_->Release(holding_);
  }

  void Hold(std::shared_ptr<TieredAllocator> ladder, const Holding& holding) {
    allocator_ = std::move(ladder);
    holding_ = holding;
    tier = holding.tier;
    if (tier == Tier::kHeap) return;
    segment = allocator_->ArenaOf(tier).SegmentOf(holding.allocation);
    offset = holding.allocation.offset();
    data = segment->data() + offset;
    hold_.emplace(segment, offset, size);
  }

  bool AllocateHeap() {
    heap_block_ = std::aligned_alloc(kSlotAlignment, holding_.bytes);
    data = static_cast<std::byte*>(heap_block_);
    return data != nullptr;
  }

 private:
  std::shared_ptr<TieredAllocator> allocator_;
  Holding holding_;
  std::optional<Segment::Hold> hold_;
  void* heap_block_ = nullptr;
  base::ForkStamp fork_stamp_;
};

TieredAllocator::TieredAllocator(const Config& config, const std::string& name,
                                 const io::RunDir& run_dir, const std::string& stem,
                                 const Staging::OnRetire& on_retire)
    : subject_("endpoint " + base::Quote(name)),
      strict_(config.on_full == OnFull::kWait),
      spill_after_(config.spill_after),
      no_spill_(SettingRoom("spill.max", 0)),
      arena_(std::make_unique<SegmentFactory>(Tier::kArena, config, limits_, run_dir, stem),
             {.idle = config.arena_idle, .grows_ahead = true, .on_retire = on_retire}, monitor_),
      heap_(config.heap_max, limits_) {
  if (config.spill_max == 0) return;
  try {
    spill_.emplace(
        std::make_unique<SegmentFactory>(Tier::kSpill, config, limits_, run_dir, stem),
        Arena::Options{.idle = std::min(config.arena_idle, kSpillIdle), .on_retire = on_retire},
        monitor_);
  } catch (const ConfigError& error) {
    // Nobody chose the default, and a read-only root is no reason not to start.
    if (config.spill_dir != Config().spill_dir) throw;
    no_spill_.limit = "an unusable spill_dir";
    base::Log(LogLevel::kWarning, "{} cannot spill to a file: {}", subject_, error.what());
  }
}

std::shared_ptr<Slot> TieredAllocator::Reserve(const Request& request) {
  TF_CHECK(request.bytes > 0);
  auto slot = std::make_shared<HeldSlot>();
  slot->size = request.bytes;
  {
    Lock lock(monitor_.mutex);
    const base::Time now = base::Clock::now();
    Attempt attempt{.request = request, .start = now, .now = now, .round = now, .called = now};
    attempt.holding.bytes = RoundUp(std::min(request.bytes, kUnlimited + 1), kSlotAlignment);
    attempt.waiter = {.tiers = TiersFor(attempt), .since = now};
    Place(lock, attempt);
    attempt.holding.birth = births_.insert(births_.end(), {attempt.now, slot.get()});
    slot->Hold(shared_from_this(), attempt.holding);
    if (request.tiers.arena && slot->tier != Tier::kArena) {
      ++spills_[static_cast<std::size_t>(attempt.shortage)];
      spilled_bytes_ += request.bytes;
    }
  }
  if (slot->tier == Tier::kHeap && !slot->AllocateHeap()) {
    throw Exhausted(fmt::format("{} was refused {} of heap by the system. Check ulimit -v",
                                subject_, base::FormatBytes(request.bytes)));
  }
  return slot;
}

void TieredAllocator::Warm() {
  const Lock lock(monitor_.mutex);
  if (!closed_) arena_.Warm();
}

void TieredAllocator::Close() {
  std::call_once(close_once_, [this] {
    {
      const Lock lock(monitor_.mutex);
      closed_ = true;
    }
    monitor_.room_changed.notify_all();
    arena_.Close();
    if (spill_) spill_->Close();
    Segment::AwaitDropped();
  });
}

// The tiers that are allowed and could ever hold the request. The others that are allowed get their
// ceiling as the obstacle.
TierSet TieredAllocator::TiersFor(Attempt& attempt) const {
  const Tiers& asked = attempt.request.tiers;
  const bool may_fall = !(strict_ && asked.arena);
  const std::array allowed = {asked.arena, asked.spill && may_fall, asked.heap && may_fall};
  TierSet tiers;
  for (std::size_t i = 0; i < allowed.size(); ++i) {
    if (!allowed[i]) continue;
    const Room& ceiling = CeilingOf(static_cast<Tier>(i));
    tiers[i] = attempt.holding.bytes <= ceiling.bytes;
    if (!tiers[i]) attempt.obstacles[i] = &ceiling;
  }
  return tiers;
}

void TieredAllocator::Place(Lock& lock, Attempt& attempt) {
  const auto leave = [&] {
    if (starvation_guard_.Leave(attempt.waiter)) monitor_.room_changed.notify_all();
  };
  try {
    for (;; attempt.now = base::Clock::now()) {
      if (closed_) throw Closed(subject_ + " is closed");
      if (attempt.waiter.tiers.none()) FailForGood(attempt);
      const Step step = Descend(attempt);
      if (step == Step::kPlaced) break;
      if (step == Step::kNeedsHeadroom) {
        Room headroom;
        {
          const Unlocked unlocked(lock);
          headroom = limits_.Headroom();
        }
        heap_.SetHeadroom(std::move(headroom));
      } else if (attempt.now >= attempt.request.deadline || attempt.interrupted) {
        FailAtDeadline(attempt, step);
      } else {
        Wait(lock, attempt, step);
      }
    }
  } catch (...) {
    leave();
    throw;
  }
  leave();
}

TieredAllocator::Step TieredAllocator::Descend(Attempt& attempt) {
  const bool can_wait = attempt.now < attempt.request.deadline;
  if (attempt.request.tiers.arena) {
    if (const Step step = Try(Tier::kArena, attempt); step != Step::kFull) return step;
    NoteFullArena(attempt);
    // Waiting for the arena is a delay only if it could help, and there is somewhere else to go.
    if (attempt.waiter.tiers[0] && attempt.waiter.tiers.count() > 1) {
      if (!attempt.spill_at) attempt.spill_at = base::After(attempt.now, spill_after_);
      if (can_wait && attempt.now < *attempt.spill_at) return Step::kDelayed;
    }
  }
  const Step spill = Try(Tier::kSpill, attempt);
  if (spill == Step::kPlaced || (spill == Step::kGrowing && can_wait)) return spill;
  const Step heap = Try(Tier::kHeap, attempt);
  return heap == Step::kFull ? spill : heap;
}

TieredAllocator::Step TieredAllocator::Try(Tier tier, Attempt& attempt) {
  const auto index = static_cast<std::size_t>(tier);
  if (!attempt.waiter.tiers[index]) return Step::kFull;
  const Room*& obstacle = attempt.obstacles[index];
  Holding& holding = attempt.holding;
  holding.tier = tier;
  if (starvation_guard_.Bars(attempt.waiter, tier, attempt.now)) {
    obstacle = &anothers_turn_;
    return Step::kFull;
  }
  if (tier == Tier::kHeap) {
    if (heap_.NeedsHeadroom(attempt.round)) return Step::kNeedsHeadroom;
    obstacle = heap_.Take(holding.bytes);
    return obstacle == nullptr ? Step::kPlaced : Step::kFull;
  }
  Arena& arena = ArenaOf(tier);
  if (const auto allocation = arena.Take(holding.bytes, attempt.now)) {
    holding.allocation = *allocation;
    return Step::kPlaced;
  }
  obstacle = arena.Grow(holding.bytes, attempt.round, attempt.now < attempt.request.deadline);
  return obstacle == nullptr ? Step::kGrowing : Step::kFull;
}

void TieredAllocator::Wait(Lock& lock, Attempt& attempt, Step step) {
  if (step == Step::kFull) {
    const base::Time youngest = births_.empty() ? base::Time::min() : births_.back().time;
    if (starvation_guard_.Refused(attempt.waiter, youngest, attempt.now))
      monitor_.room_changed.notify_all();
  }
  // Not while waiting for growth, or a slow answer from one tier would outdate the other's.
  if (step != Step::kGrowing) attempt.round = attempt.now;
  if (attempt.now >= attempt.called + kRound) {
    attempt.called = attempt.now;
    const Unlocked unlocked(lock);
    if (attempt.request.on_wait) attempt.request.on_wait();
    attempt.interrupted = base::Interrupt::Raised();
    return;
  }
  base::Time until = std::min(attempt.called + kRound, attempt.request.deadline);
  if (step == Step::kDelayed) until = std::min(until, attempt.spill_at.value_or(until));
  monitor_.room_changed.wait_until(lock, until);
  if (step != Step::kGrowing) waited_ += base::Clock::now() - attempt.now;
}

void TieredAllocator::Release(const Holding& holding) {
  const Lock lock(monitor_.mutex);
  births_.erase(holding.birth);
  if (holding.tier == Tier::kHeap) {
    heap_.Give(holding.bytes);
  } else {
    ArenaOf(holding.tier).Give(holding.allocation);
  }
  monitor_.room_changed.notify_all();
}

const Room& TieredAllocator::CeilingOf(Tier tier) const {
  if (tier == Tier::kArena) return arena_.ceiling();
  if (tier == Tier::kHeap) return heap_.ceiling();
  return spill_ ? spill_->ceiling() : no_spill_;
}

}  // namespace tensorferry::memory
