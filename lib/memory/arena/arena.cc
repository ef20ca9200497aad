#include "memory/arena/arena.h"

#include <algorithm>
#include <utility>

#include "base/thread.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {
namespace {

// Whoever finds the queue full asks again.
constexpr std::size_t kMostDemands = 16;

constexpr Duration kOfferTime = std::chrono::milliseconds(50);

// However short arena.idle is, a new segment waits this long for its first use.
constexpr Duration kLeastLife = std::chrono::seconds(1);

constexpr Duration kAheadBackoff = std::chrono::seconds(1);

}  // namespace

Arena::Arena(std::unique_ptr<SegmentFactory> supply, Options options, Monitor& monitor)
    : factory_(std::move(supply)),
      options_(std::move(options)),
      monitor_(monitor),
      ceiling_(factory_->ceiling()) {}

std::optional<Allocator::Allocation> Arena::Take(std::uint64_t bytes, base::Time now) {
  const auto allocation = books_.Allocate(bytes);
  if (!allocation) return std::nullopt;
  if (now < offered_until_ && allocation->segment() == offered_) {
    offered_until_ = base::Time::min();
    work_.notify_one();
  }
  // Only rising use is a reason to grow: steady use would make a spare again each time it retired.
  if (books_.used_bytes() > peak_used_bytes_) {
    peak_used_bytes_ = books_.used_bytes();
    ConsiderGrowingAhead(bytes, now);
  }
  return allocation;
}

const std::shared_ptr<Segment>& Arena::SegmentOf(Allocator::Allocation allocation) const {
  return members_.at(allocation.segment()).segment;
}

void Arena::Give(Allocator::Allocation allocation) {
  const std::uint64_t id = allocation.segment();
  if (!books_.Free(allocation)) return;
  const auto member = members_.find(id);
  if (member == members_.end()) {  // After Close.
    books_.RemoveSegment(id);
    return;
  }
  member->second.retire_at = base::After(base::Clock::now(), options_.idle);
  // Under steady traffic this wakes the thread once per idle period at most.
  if (member->second.retire_at < wake_at_) {
    wake_at_ = member->second.retire_at;
    work_.notify_one();
  }
}

const Room* Arena::Grow(std::uint64_t bytes, base::Time since, bool can_wait) {
  const std::uint64_t occupied = books_.total_bytes() - books_.empty_segment_bytes();
  if (WholePages(bytes) > Minus(ceiling_.bytes, occupied)) return &ceiling_;
  const bool refused = refusal_ && !Covers(*refusal_, bytes);
  if (refused && refused_at_ + kRoomLifetime >= since) return &*refusal_;
  if (!StartThread()) return &*refusal_;
  if (demands_.size() < kMostDemands &&
      std::find(demands_.begin(), demands_.end(), bytes) == demands_.end()) {
    demands_.push_back(bytes);
    work_.notify_one();
  }
  return refused && !can_wait ? &*refusal_ : nullptr;
}

std::vector<const Segment*> Arena::Segments() const {
  std::vector<const Segment*> segments;
  for (const auto& [id, member] : members_) {
    if (member.segment) segments.push_back(member.segment.get());
  }
  return segments;
}

void Arena::Warm() {
  if (!members_.empty() || !demands_.empty() || ahead_need_ != 0 || !StartThread()) return;
  ahead_need_ = PageSize();
  work_.notify_one();
}

void Arena::Close() {
  Lock lock(monitor_.mutex);
  closed_ = true;
  work_.notify_one();
  if (thread_.joinable()) {
    const Unlocked unlocked(lock);
    thread_.join();
  }
  for (const Member* member : EmptyMembers()) books_.RemoveSegment(member->segment->id());
  const auto members = std::exchange(members_, {});
  const auto supply = std::move(factory_);
  const auto on_retire = std::exchange(options_.on_retire, nullptr);
  lock.unlock();
  for (const auto& [id, member] : members) member.segment->Abandon();
}

void Arena::ConsiderGrowingAhead(std::uint64_t bytes, base::Time now) {
  const std::uint64_t largest = factory_->largest_segment();
  const std::uint64_t mapped = books_.total_bytes();
  if (!options_.grows_ahead || ahead_need_ != 0 || now < ahead_after_ || bytes > largest ||
      WholePages(bytes) > Minus(ceiling_.bytes, mapped)) {
    return;
  }
  if (books_.largest_free_block() < bytes || books_.free_bytes() < std::min(mapped / 4, largest)) {
    ahead_need_ = bytes;
    work_.notify_one();
  }
}

// Failing that, it records a refusal.
bool Arena::StartThread() {
  try {
    if (!thread_.joinable()) thread_ = base::StartThread("tf-arena", [this] { Run(); });
    return true;
  } catch (const Exhausted& error) {
    refusal_ = Room{0, Shortage::kCgroup, std::string("the number of threads: ") + error.what()};
    refused_at_ = base::Clock::now();
    return false;
  }
}

// Whether `room` takes a segment for `bytes`, once the empty ones have made way.
bool Arena::Covers(const Room& room, std::uint64_t bytes) const {
  return WholePages(bytes) <= room.bytes + books_.empty_segment_bytes();
}

void Arena::Run() {
  Lock lock(monitor_.mutex);
  while (!closed_) {
    const base::Time now = base::Clock::now();
    if (now < offered_until_) {
      // The next demand might retire that segment, and two callers could go on so for ever.
      work_.wait_until(lock, base::Time(offered_until_));
    } else if (RetireIdle(lock, now)) {
      continue;
    } else if (!demands_.empty()) {
      ServeDemand(lock);
    } else if (ahead_need_ != 0) {
      GrowAhead(lock);
    } else if (wake_at_ == base::kNever) {
      work_.wait(lock);
    } else {
      work_.wait_until(lock, base::Time(wake_at_));
    }
  }
}

void Arena::ServeDemand(Lock& lock) {
  const std::uint64_t need = demands_.front();
  if (books_.largest_free_block() < need) {
    if (auto room = AddSegment(lock, need, false)) {
      if (books_.largest_free_block() < need && Covers(*room, need)) {
        MakeWay(lock, WholePages(need) - room->bytes);
        return;
      }
      refusal_ = std::move(room);
      refused_at_ = base::Clock::now();
    } else {
      offered_until_ = base::Clock::now() + kOfferTime;
      ahead_need_ = 0;
    }
  }
  demands_.pop_front();
  monitor_.room_changed.notify_all();
}

void Arena::GrowAhead(Lock& lock) {
  if (AddSegment(lock, ahead_need_, true)) ahead_after_ = base::Clock::now() + kAheadBackoff;
  ahead_need_ = 0;
  monitor_.room_changed.notify_all();
}

// Returns the room that there was, if it fails.
std::optional<Room> Arena::AddSegment(Lock& lock, std::uint64_t need, bool ahead) {
  const SegmentFactory::Order order{.need = need, .mapped = books_.total_bytes(), .ahead = ahead};
  SegmentFactory::Delivery delivery;
  {
    const Unlocked unlocked(lock);
    delivery = factory_->Make(order, closed_);
  }
  if (!delivery.segment) return std::move(delivery.room);
  offered_ = delivery.segment->id();
  books_.AddSegment(offered_, delivery.segment->size());
  members_[offered_] = {std::move(delivery.segment),
                        base::After(base::Clock::now(), std::max(options_.idle, kLeastLife))};
  refusal_.reset();
  return std::nullopt;
}

std::vector<const Arena::Member*> Arena::EmptyMembers() const {
  std::vector<const Member*> empty;
  for (const auto& [id, member] : members_) {
    if (books_.IsEmpty(id)) empty.push_back(&member);
  }
  return empty;
}

// The smallest go first, since they serve the fewest requests.
void Arena::MakeWay(Lock& lock, std::uint64_t bytes) {
  std::vector<const Member*> empty = EmptyMembers();
  std::sort(empty.begin(), empty.end(), [](const Member* a, const Member* b) {
    return a->segment->size() < b->segment->size();
  });
  std::size_t count = 0;
  while (bytes > 0) bytes = Minus(bytes, empty.at(count++)->segment->size());
  empty.resize(count);
  Retire(lock, empty);
}

// Returns whether it retired any. If not, wake_at_ is when to look again.
bool Arena::RetireIdle(Lock& lock, base::Time now) {
  std::vector<const Member*> idle;
  // A time that has not come stands even if its segment is in use again, or each release would
  // wake this thread.
  if (wake_at_ <= now) wake_at_ = base::kNever;
  for (const Member* member : EmptyMembers()) {
    if (member->retire_at <= now) {
      idle.push_back(member);
    } else {
      wake_at_ = std::min(wake_at_, member->retire_at);
    }
  }
  if (!idle.empty()) Retire(lock, idle);
  return !idle.empty();
}

void Arena::Retire(Lock& lock, const std::vector<const Member*>& members) {
  std::vector<std::shared_ptr<Segment>> segments;
  for (const Member* member : members) {
    const std::uint64_t id = segments.emplace_back(member->segment)->id();
    books_.RemoveSegment(id);
    members_.erase(id);
  }
  refusal_.reset();
  const std::uint64_t mapped = books_.total_bytes();
  peak_used_bytes_ = std::min(peak_used_bytes_, mapped);

  const Unlocked unlocked(lock);
  for (std::shared_ptr<Segment>& segment : segments) {
    if (options_.on_retire) options_.on_retire(segment->id());
    segment->Discard();
    segment.reset();
  }
  factory_->Shrunk(mapped);
}

}  // namespace tensorferry::memory
