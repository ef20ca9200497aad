#include "endpoint/deliveries.h"

#include <fmt/core.h>

#include <utility>

#include "base/callback.h"

namespace tensorferry::internal {
namespace {

constexpr std::size_t kMaxUnseenKept = 4096;

}  // namespace

std::shared_ptr<DeliveryState> Deliveries::Begin(std::size_t receivers) {
  auto state = std::make_shared<DeliveryState>();
  state->id = ++last_id_;
  state->undecided = receivers;
  pending_.emplace_hint(pending_.end(), state->id, state);
  return state;
}

void Deliveries::Fail(DeliveryState& state, const Error& failure) {
  state.undecided = 1;
  Decide(state, failure);
}

void Deliveries::Decide(DeliveryState& state, const std::optional<Error>& failure) {
  if (failure && state.failure) {
    state.failure = Error(state.failure->code(),
                          fmt::format("{}; and {}", state.failure->what(), failure->what()));
  } else if (failure) {
    state.failure = failure;
  }
  if (--state.undecided != 0) return;
  state.done = state.staged = true;
  const auto keep = pending_.extract(state.id);
  // A cancel is somebody's decision, not a fault to be raised from an unrelated Flush.
  if (state.failure && state.callbacks.empty() && state.failure->code() != ErrorCode::kCancelled) {
    // From Flush, Timeout means "still under way", and a caller that tried again would succeed.
    const bool timed_out = state.failure->code() == ErrorCode::kTimeout;
    AddUnseen(state.id, timed_out ? Expired(state.failure->what()) : *state.failure);
  }
  if (state.callbacks.empty()) return;
  strands_.Post("callbacks",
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
  return Error(first->code(),
               fmt::format("{} (and {} more failed or expired)", first->what(), count - 1));
}

}  // namespace tensorferry::internal
