// What the TieredAllocator tells people: figures, warnings and errors.
#include <fmt/core.h>

#include "base/log.h"
#include "base/text.h"
#include "memory/sizes.h"
#include "memory/tiered_allocator.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {
namespace {

using base::FormatBytes;

constexpr Duration kWarningInterval = std::chrono::minutes(1);

constexpr std::array kTierNames = {"the arena", "the spill arena", "the heap"};

}  // namespace

Stats TieredAllocator::stats() {
  Stats stats;
  const Lock lock(monitor_.mutex);
  const Allocator& books = arena_.books();
  stats.arena_limit_bytes = arena_.cap();
  stats.arena_mapped_bytes = books.total_bytes();
  stats.arena_used_bytes = books.used_bytes();
  stats.arena_largest_free_block_bytes = books.largest_free_block();
  stats.arena_fragmentation_ratio = books.fragmentation();
  stats.arena_segments = books.segments();
  stats.live_slots = births_.size();
  if (!births_.empty()) stats.oldest_slot_age = base::Clock::now() - births_.front().time;
  for (std::size_t i = 0; i < spills_.size(); ++i) {
    stats.spills_by_reason[kShortageNames[i]] = spills_[i];
  }
  stats.spilled_bytes_total = spilled_bytes_;
  stats.spill_bytes = spill_ ? spill_->books().used_bytes() : 0;
  stats.heap_bytes = heap_.used_bytes();
  stats.waited = waited_;
  return stats;
}

Survey TieredAllocator::TakeSurvey(std::size_t slots) {
  Survey survey;
  const Lock lock(monitor_.mutex);
  const base::Time now = base::Clock::now();
  for (const Arena* arena : {&arena_, spill_ ? &*spill_ : nullptr}) {
    if (arena == nullptr) continue;
    for (const Segment* segment : arena->Segments())
      survey.segments[segment->id()] = {segment->tier(), segment->size()};
  }
  for (const auto& [born, slot] : births_) {
    if (survey.oldest.size() < slots)
      survey.oldest.push_back({slot, now - born, slot->size, slot->tier, slot->use});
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

// Settles the reason that a spill would be counted under, and warns of it.
void TieredAllocator::NoteFullArena(Attempt& attempt) {
  const Room& obstacle = *attempt.obstacles[0];
  attempt.shortage = obstacle.shortage;
  if (&obstacle == &anothers_turn_) return;
  const Allocator& books = arena_.books();
  const bool fragmented = books.free_bytes() >= attempt.holding.bytes;
  if (fragmented && attempt.shortage == Shortage::kCap) attempt.shortage = Shortage::kFragmented;

  auto& warned =
      warned_[static_cast<std::size_t>(fragmented ? Shortage::kFragmented : attempt.shortage)];
  if (warned && attempt.now < *warned + kWarningInterval) return;
  warned = attempt.now;
  const std::string state =
      fragmented ? fmt::format(
                       "is fragmented: {} of {} is free but the largest block is {} (ratio "
                       "{:.2f})",
                       FormatBytes(books.free_bytes()), FormatBytes(books.total_bytes()),
                       FormatBytes(books.largest_free_block()), books.fragmentation())
                 : fmt::format("has {} of {} in use", FormatBytes(books.used_bytes()),
                               FormatBytes(books.total_bytes()));
  base::Log(LogLevel::kWarning,
            "{} has no room for {} in its arena, which {}, and is limited by {}. Such messages {}",
            subject_, FormatBytes(attempt.request.bytes), state, obstacle.limit,
            strict_ ? "wait for releases" : "spill, which is slower");
}

std::string TieredAllocator::DescribeObstacles(const Attempt& attempt) const {
  const std::array used = {arena_.books().used_bytes(), spill_ ? spill_->books().used_bytes() : 0,
                           heap_.used_bytes()};
  std::string text;
  for (std::size_t i = 0; i < used.size(); ++i) {
    if (attempt.obstacles[i] == nullptr) continue;
    text += fmt::format("{}{} has {} in use and is limited by {}", text.empty() ? "" : "; ",
                        kTierNames[i], FormatBytes(used[i]), attempt.obstacles[i]->limit);
  }
  if (text.empty()) return "no tier is allowed for it";
  if (attempt.shortage == Shortage::kFragmented) {
    text += fmt::format("; the arena is fragmented, with no free block above {}",
                        FormatBytes(arena_.books().largest_free_block()));
  }
  if (strict_ && attempt.request.tiers.arena) text += "; on_full is wait, which forbids spilling";
  return text;
}

void TieredAllocator::FailForGood(const Attempt& attempt) const {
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
      births_.empty() ? ""
                      : fmt::format(" Live slots: {}, the oldest for {}.", births_.size(),
                                    base::FormatDuration(attempt.now - births_.front().time));
  throw Exhausted(fmt::format(
      "{} found no room for {} in {}: {}.{} Release messages sooner, or raise one of these limits",
      subject_, bytes, waited, DescribeObstacles(attempt), slots));
}

}  // namespace tensorferry::memory
