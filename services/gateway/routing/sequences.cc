#include "gateway/routing/sequences.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"

namespace tensorferry::gateway {

Sequences::Turn::Turn(Sequences& sequences, Marks marks, std::function<void()> on_due)
    : sequences_(sequences), marks_(std::move(marks)), on_due_(std::move(on_due)) {
  const base::MutexLock lock(sequences.mutex_);
  sequences.all_[{marks_.pipeline, marks_.id}].turns.push_back(this);
}

Sequences::Turn::~Turn() {
  Sequences& all = sequences_;
  const base::MutexLock lock(all.mutex_);
  const auto found = all.all_.find({marks_.pipeline, marks_.id});
  Sequence& sequence = found->second;
  std::deque<Turn*>& turns = sequence.turns;
  if (turns.front() != this) {
    const auto place = std::prev(std::find(turns.rbegin(), turns.rend(), this).base());
    *place = nullptr;
    if (*std::prev(place) == nullptr) turns.erase(place);
    return;
  }
  turns.pop_front();
  if (!succeeded_ || marks_.ends) all.Close(sequence);
  for (; !turns.empty() && turns.front() == nullptr; turns.pop_front()) all.Close(sequence);
  sequence.last_used = base::Clock::now();
  if (!turns.empty()) turns.front()->on_due_();
  if (turns.empty() && !sequence.open) all.all_.erase(found);
}

bool Sequences::Turn::is_due() const {
  const base::MutexLock lock(sequences_.mutex_);
  return sequences_.all_.find({marks_.pipeline, marks_.id})->second.turns.front() == this;
}

bool Sequences::Turn::FollowsOpenInput() const {
  const base::MutexLock lock(sequences_.mutex_);
  const std::deque<Turn*>& turns = sequences_.all_.find({marks_.pipeline, marks_.id})->second.turns;
  return std::any_of(turns.begin(), std::ranges::find(turns, this),
                     [](const Turn* turn) { return turn != nullptr && turn->is_input_open_; });
}

std::shared_ptr<Affinity> Sequences::Turn::Begin() {
  Sequences& all = sequences_;
  const base::MutexLock lock(all.mutex_);
  Sequence& sequence = all.all_.at({marks_.pipeline, marks_.id});
  if (!marks_.starts && !sequence.open) {
    throw Failure(
        Code::kFailedPrecondition,
        fmt::format("the sequence {} is not open: it has had no sequence_start, or has "
                    "ended, failed or been idle for gateway.stall_timeout ({})",
                    base::Printable(marks_.id), base::FormatDuration(all.limits_.stall_timeout)));
  }
  if (!marks_.starts) return sequence.open;
  all.Close(sequence);
  if (all.open_ == all.limits_.max_requests) {
    throw Failure(Code::kResourceExhausted,
                  fmt::format("{} sequences are open, which is gateway.max_requests", all.open_));
  }
  sequence.open = all.dispatcher_.OpenSequence();
  ++all.open_;
  return sequence.open;
}

void Sequences::Close(Sequence& sequence) {
  if (!sequence.open) return;
  dispatcher_.CloseSequence(std::exchange(sequence.open, nullptr));
  --open_;
}

void Sequences::Tick(base::Time now) {
  const base::MutexLock lock(mutex_);
  for (auto next = all_.begin(); next != all_.end();) {
    Sequence& sequence = next->second;
    const bool is_idle = sequence.turns.empty() && now - sequence.last_used > limits_.stall_timeout;
    if (is_idle) Close(sequence);
    next = is_idle ? all_.erase(next) : std::next(next);
  }
}

}  // namespace tensorferry::gateway
