#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/clock.h"
#include "base/mutex.h"
#include "memory/arena/allocator.h"
#include "memory/arena/segment_factory.h"
#include "memory/limits/allowance.h"
#include "memory/staging.h"

namespace tensorferry::memory {

// A tier made of segments. A thread, started when first needed, adds and retires them. Call
// everything except Close with `mutex` held. Sizes are multiples of kSlotAlignment.
class Arena {
 public:
  struct Options {
    Duration idle{0};  // How long an empty segment is kept.
    bool grows_ahead = false;
    Staging::OnRetire on_retire;
  };

  Arena(std::unique_ptr<SegmentFactory> factory, Options options, base::Mutex& mutex,
        std::condition_variable& room_changed);

  // Uses only the segments that exist now.
  std::optional<Allocator::Allocation> Allocate(std::uint64_t bytes, base::Time now);
  const std::shared_ptr<Segment>& SegmentOf(Allocator::Allocation allocation) const;
  void Free(Allocator::Allocation allocation);

  // Call this after Allocate has failed. It returns the limit that prevents growth, or starts
  // growing and returns null. `room_changed` is signalled when the attempt ends. A refusal from
  // well before `since` is checked again. During that check, only a caller that cannot wait gets
  // the old refusal.
  const Allowance* Grow(std::uint64_t bytes, base::Time since, bool can_wait);

  // Starts making a first segment, if there is none.
  void Warm();

  // Ends the thread, and keeps each segment only for as long as it has slots. Only Free may follow.
  void Close();

  std::vector<const Segment*> Segments() const;
  // The result is used under the caller's lock, which the analysis cannot tell is `mutex_`.
  const Allocator& allocator() const TF_NO_THREAD_SAFETY_ANALYSIS { return allocator_; }
  const Allowance& ceiling() const { return ceiling_; }
  std::uint64_t cap() const {
    mutex_.AssertHeld();
    return factory_ ? factory_->cap() : 0;
  }

 private:
  struct Entry {
    std::shared_ptr<Segment> segment;
    base::Time retire_at;  // If it is empty.
  };

  void ConsiderGrowingAhead(std::uint64_t bytes, base::Time now) TF_REQUIRES(mutex_);
  bool StartThread() TF_REQUIRES(mutex_);
  bool Covers(const Allowance& allowance, std::uint64_t bytes) const TF_REQUIRES(mutex_);

  // These run on the thread.
  void Run();
  void ServeDemand() TF_REQUIRES(mutex_);
  void GrowAhead() TF_REQUIRES(mutex_);
  std::optional<Allowance> AddSegment(std::uint64_t need, bool ahead) TF_REQUIRES(mutex_);
  std::vector<const Entry*> EmptySegments() const TF_REQUIRES(mutex_);
  void RetireSmallest(std::uint64_t bytes) TF_REQUIRES(mutex_);
  bool RetireIdle(base::Time now) TF_REQUIRES(mutex_);
  void Retire(const std::vector<const Entry*>& entries) TF_REQUIRES(mutex_);

  std::unique_ptr<SegmentFactory> factory_ TF_GUARDED_BY(mutex_);
  Options options_;  // Close drops on_retire, once the thread has ended.
  base::Mutex& mutex_;
  std::condition_variable& room_changed_;
  const Allowance ceiling_;

  Allocator allocator_ TF_GUARDED_BY(mutex_);
  std::unordered_map<std::uint64_t, Entry> segments_ TF_GUARDED_BY(mutex_);

  // The distinct sizes that callers wait for. The first stays while it is served.
  std::deque<std::uint64_t> demands_ TF_GUARDED_BY(mutex_);
  std::optional<Allowance> refusal_ TF_GUARDED_BY(mutex_);
  base::Time refused_at_ TF_GUARDED_BY(mutex_);
  // The newest segment, `offered_`, is kept for whoever asked for it until this time or its first
  // use.
  base::Time offered_until_ TF_GUARDED_BY(mutex_) = base::Time::min();
  std::uint64_t offered_ TF_GUARDED_BY(mutex_) = 0;

  std::uint64_t ahead_need_ TF_GUARDED_BY(mutex_) = 0;  // 0: no growth ahead is due or under way.
  base::Time ahead_after_ TF_GUARDED_BY(mutex_) = base::Time::min();
  std::uint64_t peak_used_bytes_ TF_GUARDED_BY(mutex_) = 0;

  std::condition_variable work_;
  base::Time wake_at_ TF_GUARDED_BY(mutex_) = base::kNever;
  std::atomic<bool> closed_{false};
  std::thread thread_ TF_GUARDED_BY(mutex_);
};

}  // namespace tensorferry::memory
