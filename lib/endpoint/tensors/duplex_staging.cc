#include "endpoint/tensors/duplex_staging.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::internal {
namespace {

using SlotPtr = std::shared_ptr<memory::Slot>;

// Traffic that is flowing makes room sooner than this.
constexpr Duration kWaitBeforeOverflow = std::chrono::milliseconds(200);
constexpr Duration kOnWaitInterval = std::chrono::milliseconds(50);
constexpr Duration kTimeToMakeSpillFile = std::chrono::seconds(5);

// Ends the wait for the arena.
struct Overflowed : std::exception {};

}  // namespace

SlotPtr WithLease(SlotPtr slot, std::shared_ptr<void> lease) {
  const auto both = std::make_shared<std::pair<std::shared_ptr<void>, SlotPtr>>(std::move(lease),
                                                                                std::move(slot));
  return {both, both->second.get()};
}

DuplexStaging::DuplexStaging(const Config& config, memory::Staging& staging,
                             std::function<void()> on_overflow)
    : waits_when_full_(config.on_full == OnFull::kWait),
      gives_room_in_order_(waits_when_full_ || !staging.HasSpillArena()),
      staging_(staging),
      on_overflow_(std::move(on_overflow)) {}

std::shared_ptr<void> DuplexStaging::Lease(std::atomic<std::uint64_t>& count,
                                           std::uint64_t amount) const {
  return {&count, [keep = counts_, amount](std::atomic<std::uint64_t>* held) { *held -= amount; }};
}

SlotPtr DuplexStaging::ReserveOutgoing(const memory::Request& request) {
  return waits_when_full_ ? Reserve(request, kOutgoing) : staging_.Reserve(request);
}

SlotPtr DuplexStaging::ReserveIncoming(const memory::Request& request) {
  if (!waits_when_full_) return staging_.Reserve(request);
  std::shared_ptr<void> share = keeps_room_ ? AwaitIncomingShare(request) : nullptr;
  SlotPtr slot = WithLease(Reserve(request, kIncoming), std::move(share));
  if (slot->tier != memory::Tier::kArena) return slot;
  counts_->in_arena[kIncoming] += request.bytes;
  return WithLease(std::move(slot), Lease(counts_->in_arena[kIncoming], request.bytes));
}

std::shared_ptr<void> DuplexStaging::AwaitIncomingShare(const memory::Request& request) {
  const std::uint64_t half = staging_.stats().arena_limit_bytes / 2;
  Counts& counts = *counts_;
  base::MutexLock lock(counts.mutex);
  const auto fits = [&]() TF_REQUIRES(counts.mutex) {
    return counts.incoming_share == 0 || counts.incoming_share + request.bytes <= half;
  };
  while (!counts.share_returned.wait_until(
      lock, std::min(request.deadline, base::Clock::now() + kOnWaitInterval), fits)) {
    if (base::Clock::now() >= request.deadline) {
      throw Exhausted(
          fmt::format("messages from other nodes hold {}, and may have half of arena.max",
                      base::FormatBytes(counts.incoming_share)));
    }
    const base::MutexUnlock unlocked(counts.mutex);
    request.on_wait();
  }
  counts.incoming_share += request.bytes;
  lock.unlock();
  return {&counts, [keep = counts_, bytes = request.bytes](Counts* held) {
            const base::MutexLock returning(held->mutex);
            held->incoming_share -= bytes;
            held->share_returned.notify_all();
          }};
}

SlotPtr DuplexStaging::Reserve(const memory::Request& request, Direction direction) {
  const base::Time start = base::Clock::now();
  const base::Time overflow_at =
      start + std::min<Duration>(kWaitBeforeOverflow, (request.deadline - start) / 2);
  SlotPtr overflow;
  memory::Request watched = request;
  watched.on_wait = [&] {
    if (request.on_wait) request.on_wait();
    if (base::Clock::now() >= overflow_at) overflow = TryOverflow(request, direction);
    if (overflow) throw Overflowed();
  };
  try {
    return staging_.Reserve(watched);
  } catch (const Overflowed&) {
    on_overflow_();
    return overflow;
  }
}

SlotPtr DuplexStaging::TryOverflow(const memory::Request& request, Direction direction) {
  const std::uint64_t opposite = counts_->in_arena[direction == kOutgoing ? kIncoming : kOutgoing];
  if (opposite == 0 || !request.tiers.arena) return nullptr;
  const memory::Stats stats = staging_.stats();
  if (stats.arena_used_bytes + request.bytes > stats.arena_limit_bytes + opposite) return nullptr;
  if (std::uint64_t none = 0; !counts_->overflowed[direction].compare_exchange_strong(none, 1))
    return nullptr;
  const std::shared_ptr<void> lease = Lease(counts_->overflowed[direction], 1);

  const base::Time now = base::Clock::now();
  for (const memory::Request& other :
       {memory::Request{request.bytes, {false, false, request.tiers.heap}, now},
        memory::Request{request.bytes,
                        {false, request.tiers.spill, false},
                        std::min(request.deadline, now + kTimeToMakeSpillFile),
                        request.on_wait}}) {
    if (!other.tiers.heap && !other.tiers.spill) continue;
    try {
      return WithLease(staging_.Reserve(other), lease);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kExhausted && error.code() != ErrorCode::kTimeout) throw;
    }
  }
  return nullptr;
}

}  // namespace tensorferry::internal
