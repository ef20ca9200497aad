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

using base::FormatBytes;

// Spilled bytes are written to disk even after their release, for as long as their file exists.
constexpr Duration kSpillIdle = std::chrono::seconds(1);

constexpr Duration kPollInterval = std::chrono::milliseconds(50);
constexpr Duration kWarningInterval = std::chrono::minutes(1);
constexpr std::array kTierNames = {"the arena", "the spill arena", "the heap"};

}  // namespace

class TieredAllocator::HeldSlot : public Slot {
 public:
  HeldSlot() = default;
  HeldSlot(const HeldSlot&) = delete;
  HeldSlot& operator=(const HeldSlot&) = delete;

  ~HeldSlot() {
    if (!allocator_ || fork_stamp_.inherited()) return;
    std::free(heap_block_);
    allocator_->Release(reservation_);
  }

  void Hold(std::shared_ptr<TieredAllocator> allocator, const Reservation& reservation) {
    allocator_ = std::move(allocator);
    reservation_ = reservation;
    tier = reservation.tier;
    if (tier == Tier::kHeap) return;
    allocator_->mutex_.AssertHeld();
    segment = allocator_->ArenaOf(tier).SegmentOf(reservation.allocation);
    offset = reservation.allocation.offset();
    data = segment->data() + offset;
    hold_.emplace(segment, offset, size);
  }

  bool AllocateHeap() {
    heap_block_ = std::aligned_alloc(kSlotAlignment, reservation_.bytes);
    data = static_cast<std::byte*>(heap_block_);
    return data != nullptr;
  }

 private:
  std::shared_ptr<TieredAllocator> allocator_;
  Reservation reservation_;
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
      no_spill_(SettingAllowance("spill.max", 0)),
      arena_(std::make_unique<SegmentFactory>(Tier::kArena, config, limits_, run_dir, stem,
                                              on_pinned_),
             {.idle = config.arena_idle, .grows_ahead = true, .on_retire = on_retire}, mutex_,
             room_changed_),
      heap_(config.heap_max, limits_) {
  if (config.spill_max == 0) return;
  try {
    spill_.emplace(
        std::make_unique<SegmentFactory>(Tier::kSpill, config, limits_, run_dir, stem, on_pinned_),
        Arena::Options{.idle = std::min(config.arena_idle, kSpillIdle), .on_retire = on_retire},
        mutex_, room_changed_);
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
    base::MutexLock lock(mutex_);
    const base::Time now = base::Clock::now();
    Attempt attempt{
        .request = request, .start = now, .now = now, .measure_after = now, .polled_at = now};
    attempt.reservation.bytes = RoundUp(std::min(request.bytes, kUnlimited + 1), kSlotAlignment);
    attempt.waiter = {.tiers = TiersFor(attempt), .since = now};
    Place(lock, attempt);
    attempt.reservation.entry = live_slots_.insert(live_slots_.end(), {attempt.now, slot.get()});
    slot->Hold(shared_from_this(), attempt.reservation);
    if (request.tiers.arena && slot->tier != Tier::kArena) {
      ++spills_[static_cast<std::size_t>(attempt.shortage)];
      spilled_bytes_ += request.bytes;
    }
  }
  if (slot->tier == Tier::kHeap && !slot->AllocateHeap()) {
    throw Exhausted(fmt::format("{} was refused {} of heap by the system. Check ulimit -v",
                                subject_, FormatBytes(request.bytes)));
  }
  return slot;
}

bool TieredAllocator::HasSpillArena() {
  const base::MutexLock lock(mutex_);
  return spill_.has_value();
}

void TieredAllocator::Warm() {
  const base::MutexLock lock(mutex_);
  if (!closed_) arena_.Warm();
}

void TieredAllocator::Close() {
  std::call_once(close_once_, [this] {
    base::MutexLock lock(mutex_);
    closed_ = true;
    const std::vector<Arena*> arenas = Arenas();
    lock.unlock();
    room_changed_.notify_all();
    for (Arena* arena : arenas) arena->Close();
    Segment::AwaitDropped();
  });
}

// The tiers that are allowed and could ever hold the request. For an allowed tier that is too
// small, it records the ceiling as the obstacle.
TierSet TieredAllocator::TiersFor(Attempt& attempt) const {
  const Tiers& asked = attempt.request.tiers;
  const bool may_fall = !(strict_ && asked.arena);
  const std::array allowed = {asked.arena, asked.spill && may_fall, asked.heap && may_fall};
  TierSet tiers;
  for (std::size_t i = 0; i < allowed.size(); ++i) {
    if (!allowed[i]) continue;
    const Allowance& ceiling = CeilingOf(static_cast<Tier>(i));
    tiers[i] = attempt.reservation.bytes <= ceiling.bytes;
    if (!tiers[i]) attempt.obstacles[i] = &ceiling;
  }
  return tiers;
}

void TieredAllocator::Place(base::MutexLock& lock, Attempt& attempt) {
  const auto leave = [&]() TF_REQUIRES(mutex_) {
    if (starvation_guard_.Leave(attempt.waiter)) room_changed_.notify_all();
  };
  try {
    for (;; attempt.now = base::Clock::now()) {
      if (closed_) throw Closed(subject_ + " is closed");
      if (attempt.waiter.tiers.none()) FailAsTooLarge(attempt);
      const Step step = TryTiers(attempt);
      if (step == Step::kPlaced) break;
      if (step == Step::kNeedsHeadroom) {
        Allowance headroom;
        {
          const base::MutexUnlock unlocked(mutex_);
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

TieredAllocator::Step TieredAllocator::TryTiers(Attempt& attempt) {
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
  const Allowance*& obstacle = attempt.obstacles[index];
  Reservation& reservation = attempt.reservation;
  reservation.tier = tier;
  if (starvation_guard_.Blocks(attempt.waiter, tier, attempt.now)) {
    obstacle = &others_priority_;
    return Step::kFull;
  }
  if (tier == Tier::kHeap) {
    if (heap_.NeedsHeadroom(attempt.measure_after)) return Step::kNeedsHeadroom;
    obstacle = heap_.Allocate(reservation.bytes);
    return obstacle == nullptr ? Step::kPlaced : Step::kFull;
  }
  Arena& arena = ArenaOf(tier);
  if (const auto allocation = arena.Allocate(reservation.bytes, attempt.now)) {
    reservation.allocation = *allocation;
    return Step::kPlaced;
  }
  obstacle =
      arena.Grow(reservation.bytes, attempt.measure_after, attempt.now < attempt.request.deadline);
  return obstacle == nullptr ? Step::kGrowing : Step::kFull;
}

void TieredAllocator::Wait(base::MutexLock& lock, Attempt& attempt, Step step) {
  if (step == Step::kFull) {
    const base::Time youngest = live_slots_.empty() ? base::Time::min() : live_slots_.back().time;
    if (starvation_guard_.Refused(attempt.waiter, youngest, attempt.now))
      room_changed_.notify_all();
  }
  // While a tier is growing, earlier measurements stay valid. Otherwise a slow answer from one tier
  // would make the other's too old.
  if (step != Step::kGrowing) attempt.measure_after = attempt.now;
  if (attempt.now >= attempt.polled_at + kPollInterval) {
    attempt.polled_at = attempt.now;
    const base::MutexUnlock unlocked(mutex_);
    if (attempt.request.on_wait) attempt.request.on_wait();
    attempt.interrupted = base::Interrupt::Raised();
    return;
  }
  base::Time until = std::min(attempt.polled_at + kPollInterval, attempt.request.deadline);
  if (step == Step::kDelayed) until = std::min(until, attempt.spill_at.value_or(until));
  room_changed_.wait_until(lock, until);
  if (step != Step::kGrowing) waited_ += base::Clock::now() - attempt.now;
}

void TieredAllocator::Release(const Reservation& reservation) {
  const base::MutexLock lock(mutex_);
  live_slots_.erase(reservation.entry);
  if (reservation.tier == Tier::kHeap) {
    heap_.Free(reservation.bytes);
  } else {
    ArenaOf(reservation.tier).Free(reservation.allocation);
  }
  room_changed_.notify_all();
}

std::vector<Arena*> TieredAllocator::Arenas() {
  if (spill_) return {&arena_, &*spill_};
  return {&arena_};
}

const Allowance& TieredAllocator::CeilingOf(Tier tier) const {
  if (tier == Tier::kArena) return arena_.ceiling();
  if (tier == Tier::kHeap) return heap_.ceiling();
  return spill_ ? spill_->ceiling() : no_spill_;
}

Stats TieredAllocator::stats() {
  Stats stats;
  const base::MutexLock lock(mutex_);
  const Allocator& allocator = arena_.allocator();
  stats.arena_limit_bytes = arena_.cap();
  stats.arena_mapped_bytes = allocator.total_bytes();
  stats.arena_used_bytes = allocator.used_bytes();
  stats.arena_largest_free_block_bytes = allocator.largest_free_block();
  stats.arena_fragmentation_ratio = allocator.fragmentation();
  stats.arena_segments = allocator.segments();
  stats.live_slots = live_slots_.size();
  if (!live_slots_.empty()) stats.oldest_slot_age = base::Clock::now() - live_slots_.front().time;
  for (std::size_t i = 0; i < spills_.size(); ++i) {
    stats.spills_by_reason[kShortageNames[i]] = spills_[i];
  }
  stats.spilled_bytes_total = spilled_bytes_;
  stats.spill_bytes = spill_ ? spill_->allocator().used_bytes() : 0;
  stats.heap_bytes = heap_.used_bytes();
  stats.waited = waited_;
  return stats;
}

Survey TieredAllocator::TakeSurvey(std::size_t slots) {
  Survey survey;
  const base::MutexLock lock(mutex_);
  const base::Time now = base::Clock::now();
  for (const Arena* arena : Arenas()) {
    for (const Segment* segment : arena->Segments())
      survey.segments[segment->id()] = {segment->tier(), segment->size()};
  }
  for (const auto& [reserved_at, slot] : live_slots_) {
    if (survey.oldest.size() < slots)
      survey.oldest.push_back({slot, now - reserved_at, slot->size, slot->tier, slot->use});
    if (!slot->segment) continue;
    auto& used = survey.segments[slot->segment->id()].used;
    const std::uint64_t part = slot->segment->size() / used.size();
    for (std::uint64_t at = slot->offset, end = at + slot->size; at < end;
         at = RoundDown(at, part) + part) {
      used.at(at / part) += std::min(end, RoundDown(at, part) + part) - at;
    }
  }
  return survey;
}

// Chooses the reason that a spill would be counted under, and warns of it.
void TieredAllocator::NoteFullArena(Attempt& attempt) {
  const Allowance& obstacle = *attempt.obstacles[0];
  attempt.shortage = obstacle.shortage;
  if (&obstacle == &others_priority_) return;
  const Allocator& allocator = arena_.allocator();
  const bool fragmented = allocator.free_bytes() >= attempt.reservation.bytes;
  if (fragmented && attempt.shortage == Shortage::kCap) attempt.shortage = Shortage::kFragmented;

  auto& warned =
      warned_[static_cast<std::size_t>(fragmented ? Shortage::kFragmented : attempt.shortage)];
  if (warned && attempt.now < *warned + kWarningInterval) return;
  warned = attempt.now;
  const std::string state =
      fragmented ? fmt::format(
                       "is fragmented: {} of {} is free but the largest block is {} (ratio "
                       "{:.2f})",
                       FormatBytes(allocator.free_bytes()), FormatBytes(allocator.total_bytes()),
                       FormatBytes(allocator.largest_free_block()), allocator.fragmentation())
                 : fmt::format("has {} of {} in use", FormatBytes(allocator.used_bytes()),
                               FormatBytes(allocator.total_bytes()));
  base::Log(LogLevel::kWarning,
            "{} has no room for {} in its arena, which {}, and is limited by {}. Such messages {}",
            subject_, FormatBytes(attempt.request.bytes), state, obstacle.limit,
            strict_ ? "wait for releases" : "spill, which is slower");
}

std::string TieredAllocator::DescribeObstacles(const Attempt& attempt) const {
  const std::array used = {arena_.allocator().used_bytes(),
                           spill_ ? spill_->allocator().used_bytes() : 0, heap_.used_bytes()};
  std::string text;
  for (std::size_t i = 0; i < used.size(); ++i) {
    if (attempt.obstacles[i] == nullptr) continue;
    text += fmt::format("{}{} has {} in use and is limited by {}", text.empty() ? "" : "; ",
                        kTierNames[i], FormatBytes(used[i]), attempt.obstacles[i]->limit);
  }
  if (text.empty()) return "no tier is allowed for it";
  if (attempt.shortage == Shortage::kFragmented) {
    text += fmt::format("; the arena is fragmented, with no free block above {}",
                        FormatBytes(arena_.allocator().largest_free_block()));
  }
  if (strict_ && attempt.request.tiers.arena) text += "; on_full is wait, which forbids spilling";
  return text;
}

void TieredAllocator::FailAsTooLarge(const Attempt& attempt) const {
  throw Exhausted(
      fmt::format("{} can never stage {}: {}. Raise one of these limits, or send less at a time",
                  subject_, FormatBytes(attempt.request.bytes), DescribeObstacles(attempt)));
}

void TieredAllocator::FailAtDeadline(const Attempt& attempt, Step step) const {
  const std::string bytes = FormatBytes(attempt.request.bytes);
  const std::string waited = base::FormatDuration(attempt.now - attempt.start);
  if (step == Step::kGrowing) {
    throw Timeout(fmt::format(
        "{} was still preparing a segment for {} after {}. Try again, or allow more time", subject_,
        bytes, waited));
  }
  const std::string slots =
      live_slots_.empty()
          ? ""
          : fmt::format(" Live slots: {}, the oldest for {}.", live_slots_.size(),
                        base::FormatDuration(attempt.now - live_slots_.front().time));
  throw Exhausted(fmt::format(
      "{} found no room for {} in {}: {}.{} Release messages sooner, or raise one of these limits",
      subject_, bytes, waited, DescribeObstacles(attempt), slots));
}

}  // namespace tensorferry::memory
