#include "memory/arena/arena.h"

#include <algorithm>
#include <utility>

#include "base/thread.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {
namespace {

// A caller that finds the queue of demands full asks again later.
constexpr std::size_t kMostDemands = 16;

constexpr Duration kOfferTime = std::chrono::milliseconds(50);

// However short arena.idle is, a new segment waits this long for its first use.
constexpr Duration kLeastLife = std::chrono::seconds(1);

constexpr Duration kAheadBackoff = std::chrono::seconds(1);

}  // namespace

Arena::Arena(std::unique_ptr<SegmentFactory> factory, Options options, base::Mutex& mutex,
             std::condition_variable& room_changed)
    : factory_(std::move(factory)),
      options_(std::move(options)),
      mutex_(mutex),
      room_changed_(room_changed),
      ceiling_(factory_->ceiling()) {}

std::optional<Allocator::Allocation> Arena::Allocate(std::uint64_t bytes, base::Time now) {
  mutex_.AssertHeld();
  const auto allocation = allocator_.Allocate(bytes);
  if (!allocation) return std::nullopt;
  if (now < offered_until_ && allocation->segment() == offered_) {
    offered_until_ = base::Time::min();
    work_.notify_one();
  }
  // Grow ahead only while use is rising. Under steady use, a spare segment would be made and
  // retired over and over.
  if (allocator_.used_bytes() > peak_used_bytes_) {
    peak_used_bytes_ = allocator_.used_bytes();
    ConsiderGrowingAhead(bytes, now);
  }
  return allocation;
}

const std::shared_ptr<Segment>& Arena::SegmentOf(Allocator::Allocation allocation) const {
  mutex_.AssertHeld();
  return segments_.at(allocation.segment()).segment;
}

void Arena::Free(Allocator::Allocation allocation) {
  mutex_.AssertHeld();
  const std::uint64_t id = allocation.segment();
  if (!allocator_.Free(allocation)) return;
  const auto entry = segments_.find(id);
  if (entry == segments_.end()) {  // After Close.
    allocator_.RemoveSegment(id);
    return;
  }
  entry->second.retire_at = base::After(base::Clock::now(), options_.idle);
  // Under steady traffic this wakes the thread once per idle period at most.
  if (entry->second.retire_at < wake_at_) {
    wake_at_ = entry->second.retire_at;
    work_.notify_one();
  }
}

const Allowance* Arena::Grow(std::uint64_t bytes, base::Time since, bool can_wait) {
  mutex_.AssertHeld();
  const std::uint64_t occupied = allocator_.total_bytes() - allocator_.empty_segment_bytes();
  if (WholePages(bytes) > Minus(ceiling_.bytes, occupied)) return &ceiling_;
  const bool refused = refusal_ && !Covers(*refusal_, bytes);
  if (refused && refused_at_ + kAllowanceLifetime >= since) return &*refusal_;
  if (!StartThread()) return &*refusal_;
  if (demands_.size() < kMostDemands &&
      std::find(demands_.begin(), demands_.end(), bytes) == demands_.end()) {
    demands_.push_back(bytes);
    work_.notify_one();
  }
  return refused && !can_wait ? &*refusal_ : nullptr;
}

std::vector<const Segment*> Arena::Segments() const {
  mutex_.AssertHeld();
  std::vector<const Segment*> segments;
  for (const auto& [id, entry] : segments_) {
    if (entry.segment) segments.push_back(entry.segment.get());
  }
  return segments;
}

void Arena::Warm() {
  mutex_.AssertHeld();
  if (!segments_.empty() || !demands_.empty() || ahead_need_ != 0 || !StartThread()) return;
  ahead_need_ = PageSize();
  work_.notify_one();
}

void Arena::Close() {
  base::MutexLock lock(mutex_);
  closed_ = true;
  work_.notify_one();
  if (std::thread thread = std::move(thread_); thread.joinable()) {
    const base::MutexUnlock unlocked(mutex_);
    thread.join();
  }
  for (const Entry* entry : EmptySegments()) allocator_.RemoveSegment(entry->segment->id());
  const auto entries = std::exchange(segments_, {});
  const auto factory = std::move(factory_);
  const auto on_retire = std::exchange(options_.on_retire, nullptr);
  lock.unlock();
  for (const auto& [id, entry] : entries) entry.segment->Abandon();
}

void Arena::ConsiderGrowingAhead(std::uint64_t bytes, base::Time now) {
  const std::uint64_t largest = factory_->largest_segment();
  const std::uint64_t mapped = allocator_.total_bytes();
  if (!options_.grows_ahead || ahead_need_ != 0 || now < ahead_after_ || bytes > largest ||
      WholePages(bytes) > Minus(ceiling_.bytes, mapped)) {
    return;
  }
  if (allocator_.largest_free_block() < bytes ||
      allocator_.free_bytes() < std::min(mapped / 4, largest)) {
    ahead_need_ = bytes;
    work_.notify_one();
  }
}

// Records a refusal if the thread cannot start.
bool Arena::StartThread() {
  try {
    if (!thread_.joinable()) thread_ = base::StartThread("tf-arena", [this] { Run(); });
    return true;
  } catch (const Exhausted& error) {
    refusal_ =
        Allowance{0, Shortage::kCgroup, std::string("the number of threads: ") + error.what()};
    refused_at_ = base::Clock::now();
    return false;
  }
}

// Whether a segment for `bytes` would fit `allowance` once the empty segments were retired.
bool Arena::Covers(const Allowance& allowance, std::uint64_t bytes) const {
  return WholePages(bytes) <= allowance.bytes + allocator_.empty_segment_bytes();
}

void Arena::Run() {
  base::MutexLock lock(mutex_);
  while (!closed_) {
    const base::Time now = base::Clock::now();
    if (now < offered_until_) {
      // Serving the next demand now might retire the new segment before its first use. Two callers
      // could undo each other's growth in that way for ever.
      work_.wait_until(lock, base::Time(offered_until_));
    } else if (RetireIdle(now)) {
      continue;
    } else if (!demands_.empty()) {
      ServeDemand();
    } else if (ahead_need_ != 0) {
      GrowAhead();
    } else if (wake_at_ == base::kNever) {
      work_.wait(lock);
    } else {
      work_.wait_until(lock, base::Time(wake_at_));
    }
  }
}

void Arena::ServeDemand() {
  const std::uint64_t need = demands_.front();
  if (allocator_.largest_free_block() < need) {
    if (auto allowance = AddSegment(need, false)) {
      if (allocator_.largest_free_block() < need && Covers(*allowance, need)) {
        RetireSmallest(WholePages(need) - allowance->bytes);
        return;
      }
      refusal_ = std::move(allowance);
      refused_at_ = base::Clock::now();
    } else {
      offered_until_ = base::Clock::now() + kOfferTime;
      ahead_need_ = 0;
    }
  }
  demands_.pop_front();
  room_changed_.notify_all();
}

void Arena::GrowAhead() {
  if (AddSegment(ahead_need_, true)) ahead_after_ = base::Clock::now() + kAheadBackoff;
  ahead_need_ = 0;
  room_changed_.notify_all();
}

// On failure, returns the allowance that was too small.
std::optional<Allowance> Arena::AddSegment(std::uint64_t need, bool ahead) {
  const SegmentFactory::Growth growth{
      .need = need, .mapped = allocator_.total_bytes(), .ahead = ahead};
  SegmentFactory::Result result;
  {
    SegmentFactory& factory = *factory_;
    const base::MutexUnlock unlocked(mutex_);
    result = factory.Make(growth, closed_);
  }
  if (!result.segment) return std::move(result.allowance);
  offered_ = result.segment->id();
  allocator_.AddSegment(offered_, result.segment->size());
  segments_[offered_] = {std::move(result.segment),
                         base::After(base::Clock::now(), std::max(options_.idle, kLeastLife))};
  refusal_.reset();
  return std::nullopt;
}

std::vector<const Arena::Entry*> Arena::EmptySegments() const {
  std::vector<const Entry*> empty;
  for (const auto& [id, entry] : segments_) {
    if (allocator_.IsEmpty(id)) empty.push_back(&entry);
  }
  return empty;
}

// The smallest go first, since they serve the fewest requests.
void Arena::RetireSmallest(std::uint64_t bytes) {
  std::vector<const Entry*> empty = EmptySegments();
  std::sort(empty.begin(), empty.end(),
            [](const Entry* a, const Entry* b) { return a->segment->size() < b->segment->size(); });
  std::size_t count = 0;
  while (bytes > 0) bytes = Minus(bytes, empty.at(count++)->segment->size());
  empty.resize(count);
  Retire(empty);
}

// Returns whether it retired any. If not, wake_at_ is when to look again.
bool Arena::RetireIdle(base::Time now) {
  std::vector<const Entry*> idle;
  // A future wake-up time is kept even if its segment is in use again. Otherwise each release would
  // wake this thread.
  if (wake_at_ <= now) wake_at_ = base::kNever;
  for (const Entry* entry : EmptySegments()) {
    if (entry->retire_at <= now) {
      idle.push_back(entry);
    } else {
      wake_at_ = std::min(wake_at_, entry->retire_at);
    }
  }
  if (!idle.empty()) Retire(idle);
  return !idle.empty();
}

void Arena::Retire(const std::vector<const Entry*>& entries) {
  std::vector<std::shared_ptr<Segment>> segments;
  for (const Entry* entry : entries) {
    const std::uint64_t id = segments.emplace_back(entry->segment)->id();
    allocator_.RemoveSegment(id);
    segments_.erase(id);
  }
  refusal_.reset();
  const std::uint64_t mapped = allocator_.total_bytes();
  peak_used_bytes_ = std::min(peak_used_bytes_, mapped);

  SegmentFactory& factory = *factory_;
  const base::MutexUnlock unlocked(mutex_);
  for (std::shared_ptr<Segment>& segment : segments) {
    if (options_.on_retire) options_.on_retire(segment->id());
    segment->Discard();
    segment.reset();
  }
  factory.Shrunk(mapped);
}

}  // namespace tensorferry::memory
