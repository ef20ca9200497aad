#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/clock.h"
#include "memory/arena/allocator.h"
#include "memory/arena/segment_factory.h"
#include "memory/limits/room.h"
#include "memory/monitor.h"
#include "memory/staging.h"

namespace tensorferry::memory {

// A tier made of segments, with a thread, started on first need, that adds and retires them. Call
// everything but Close with the monitor's mutex held. Sizes are multiples of kSlotAlignment.
class Arena {
 public:
  struct Options {
    Duration idle{0};  // How long an empty segment is kept.
    bool grows_ahead = false;
    Staging::OnRetire on_retire;
  };

  Arena(std::unique_ptr<SegmentFactory> supply, Options options, Monitor& monitor);

  // Room in the segments that there are.
  std::optional<Allocator::Allocation> Take(std::uint64_t bytes, base::Time now);
  const std::shared_ptr<Segment>& SegmentOf(Allocator::Allocation allocation) const;
  void Give(Allocator::Allocation allocation);

  // After Take has failed: returns the limit that rules growth out, or starts growing and returns
  // null. The monitor is signalled when there is news. A refusal from well before `since` is
  // checked again, and meanwhile holds only for a caller that cannot wait.
  const Room* Grow(std::uint64_t bytes, base::Time since, bool can_wait);

  // Starts on a first segment, if there is none.
  void Warm();

  // Ends the thread, and leaves each segment to the slots in it. Only Give may follow.
  void Close();

  std::vector<const Segment*> Segments() const;
  const Allocator& books() const { return books_; }
  const Room& ceiling() const { return ceiling_; }
  std::uint64_t cap() const { return factory_ ? factory_->cap() : 0; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Member {
    std::shared_ptr<Segment> segment;
    base::Time retire_at;  // If it is empty.
  };

  void ConsiderGrowingAhead(std::uint64_t bytes, base::Time now);
  bool StartThread();
  bool Covers(const Room& room, std::uint64_t bytes) const;

  // These run on the thread.
  void Run();
  void ServeDemand(Lock& lock);
  void GrowAhead(Lock& lock);
  std::optional<Room> AddSegment(Lock& lock, std::uint64_t need, bool ahead);
  std::vector<const Member*> EmptyMembers() const;
  void MakeWay(Lock& lock, std::uint64_t bytes);
  bool RetireIdle(Lock& lock, base::Time now);
  void Retire(Lock& lock, const std::vector<const Member*>& members);

  std::unique_ptr<SegmentFactory> factory_;
  Options options_;
  Monitor& monitor_;
  const Room ceiling_;

  Allocator books_;
  std::unordered_map<std::uint64_t, Member> members_;

  std::deque<std::uint64_t> demands_;  // Distinct sizes. The first stays while it is served.
  std::optional<Room> refusal_;
  base::Time refused_at_;
  // Until then, or until it is used, the newest segment is left for whoever asked for it.
  base::Time offered_until_ = base::Time::min();
  std::uint64_t offered_ = 0;

  std::uint64_t ahead_need_ = 0;  // 0: no growth ahead is due or under way.
  base::Time ahead_after_ = base::Time::min();
  std::uint64_t peak_used_bytes_ = 0;

  std::condition_variable work_;
  base::Time wake_at_ = base::kNever;
  std::atomic<bool> closed_{false};
  std::thread thread_;
};

}  // namespace tensorferry::memory
