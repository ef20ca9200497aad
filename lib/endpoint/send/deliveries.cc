#include "endpoint/send/deliveries.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/callback.h"

namespace tensorferry::internal {
namespace {

constexpr std::size_t kMaxSpareStates = 4096;
constexpr std::size_t kMaxUnseenKept = 4096;
constexpr std::size_t kMaxUnseenNamed = 16;

void AddFailure(DeliveryState::Receiver& receiver, const Error& failure) {
  receiver.failure = failure;
  std::optional<Error>& all = receiver.delivery->failure;
  if (!all) {
    all = failure;
  } else if (!std::string_view(all->what()).ends_with(failure.what())) {
    all = Error(all->code(), fmt::format("{}; and {}", all->what(), failure.what()));
  }
}

}  // namespace

std::shared_ptr<DeliveryState> Deliveries::Begin(std::size_t receivers) {
  if (spare_.empty()) spare_.push_back(std::make_shared<DeliveryState>());
  const auto place = spare_.begin();
  DeliveryState& state = **place;
  if (state.receivers.size() != receivers) state.receivers.assign(receivers, {&state});
  pending_.splice(pending_.end(), spare_, place);
  state.id = ++last_id_;
  state.receivers.front().entry = {};
  state.undecided = receivers;
  state.staged = state.done = false;
  state.place = place;
  return *place;
}

void Deliveries::Watch(DeliveryState::Receiver& receiver) {
  const std::shared_ptr<DeliveryState>& state = *receiver.delivery->place;
  if (state.use_count() == 1 && state->undecided == 1) return;  // Only `pending_` has it.
  if (watched_.size() >= prune_watched_at_) {
    std::erase_if(watched_, [](const auto& one) { return one.second.expired(); });
    prune_watched_at_ = 2 * watched_.size() + 4;
  }
  watched_.emplace(receiver.entry, state);
}

void Deliveries::OnLateFailure(const protocol::EntryId& entry, const Error& failure) {
  const auto watched = watched_.extract(entry);
  const auto state = watched ? watched.mapped().lock() : nullptr;
  if (!state || failure.code() == ErrorCode::kExpired) return AddUnseen(++last_id_, failure);
  AddFailure(*std::ranges::find(state->receivers, entry, &DeliveryState::Receiver::entry), failure);
  if (state->done) AddUnseen(state->id, failure);
}

void Deliveries::Decide(DeliveryState::Receiver& receiver, const std::optional<Error>& failure) {
  DeliveryState& state = *receiver.delivery;
  if (!failure && state.receivers.size() == 1 && state.place->use_count() == 1 &&
      state.callbacks.empty() && spare_.size() < kMaxSpareStates) {
    return spare_.splice(spare_.begin(), pending_, state.place);
  }
  failure ? AddFailure(receiver, *failure) : Watch(receiver);
  if (--state.undecided != 0) return;
  state.done = state.staged = true;
  const std::shared_ptr<DeliveryState> keep = std::move(*state.place);
  pending_.erase(state.place);
  waiters_.Wake(state.topic());
  // A cancel is somebody's decision, not a fault to be raised from an unrelated Flush.
  if (state.failure && state.callbacks.empty() && state.failure->code() != ErrorCode::kCancelled) {
    // From Flush, Timeout means "still under way", and a caller that tried again would succeed.
    const bool timed_out = state.failure->code() == ErrorCode::kTimeout;
    AddUnseen(state.id, timed_out ? Expired(state.failure->what()) : *state.failure);
  }
  if (state.callbacks.empty()) return;
  task_queues_.Post("callbacks",
                    [callbacks = std::exchange(state.callbacks, {}), outcome = state.failure] {
                      for (const auto& callback : callbacks) base::RunCallback(callback, outcome);
                    });
}

void Deliveries::AddUnseen(std::uint64_t id, const Error& failure) {
  if (unseen_.size() < kMaxUnseenKept) {
    unseen_.emplace(id, failure);
  } else {
    ++unseen_and_not_kept_;
    last_not_kept_ = failure;
  }
}

std::optional<Error> Deliveries::TakeUnseen() {
  const auto kept = std::exchange(unseen_, {});
  std::optional<Error> first = std::exchange(last_not_kept_, std::nullopt);
  const std::uint64_t count = kept.size() + std::exchange(unseen_and_not_kept_, 0);
  if (!kept.empty()) first = kept.begin()->second;
  if (!first || count == 1) return first;
  std::string others;
  std::size_t named = 0;
  for (const auto& [id, failure] : kept) {
    if (++named > kMaxUnseenNamed) break;
    if (named > 1) others += fmt::format("{} {}", named == 2 ? ":" : ";", failure.what());
  }
  return Error(first->code(),
               fmt::format("{} (and {} more failed or expired{}{})", first->what(), count - 1,
                           others, count > kMaxUnseenNamed ? "; ..." : ""));
}

}  // namespace tensorferry::internal
