#include <fmt/core.h>

#include <utility>

#include "base/callback.h"
#include "base/text.h"
#include "endpoint/access.h"
#include "endpoint/engine.h"

namespace tensorferry {
namespace {

using internal::DeliveryState;
using internal::EventLoop;
using internal::SendContext;

// Visits the sessions that have yet to acknowledge everything.
template <typename Visit>
void ForEachSlowReceiver(SendContext& context, const DeliveryState& state,
                         const Visit& visit) TF_LOCKED {
  for (const auto& receiver : state.receivers) {
    protocol::Session* session = context.sessions.Find(receiver.entry.peer);
    if (session != nullptr && session->outbox().unacknowledged() != 0) visit(*session);
  }
}

void RequestAcks(SendContext& context, const DeliveryState& state) TF_LOCKED {
  ForEachSlowReceiver(context, state, [](protocol::Session& session) { session.RequestAck(); });
}

// Afterwards, its failure counts as seen.
void AwaitDone(SendContext& context, EventLoop::Lock& lock, const DeliveryState& state,
               std::optional<Duration> timeout) TF_LOCKED {
  const auto is_done = [&]() TF_LOCKED {
    if (!state.done) RequestAcks(context, state);
    return state.done;
  };
  if (!lock.WaitUntil(context.state.Deadline(timeout), is_done, state.topic())) {
    std::string slow;
    ForEachSlowReceiver(context, state, [&](const protocol::Session& session) {
      slow += ", waiting for " + base::Quote(session.peer().name);
    });
    throw Timeout(fmt::format("the send is still under way{}", slow));
  }
  context.deliveries.MarkSeen(state);
}

}  // namespace

Delivery internal::Access::MakeDelivery(std::shared_ptr<Engine> engine,
                                        std::shared_ptr<DeliveryState> state) {
  Delivery delivery;
  delivery.engine_ = std::move(engine);
  delivery.state_ = std::move(state);
  return delivery;
}

bool Delivery::staged() const {
  const EventLoop::Lock lock(engine_->sending().loop);
  return state_->staged;
}

void Delivery::WaitStaged(std::optional<Duration> timeout) const {
  SendContext& context = engine_->sending();
  EventLoop::Lock lock(context.loop);
  if (!lock.WaitUntil(context.state.Deadline(timeout), [&] { return state_->staged; }))
    throw Timeout("the send has yet to copy its tensors, and is still under way");
}

bool Delivery::done() const {
  const EventLoop::Lock lock(engine_->sending().loop);
  return state_->done;
}

void Delivery::Wait(std::optional<Duration> timeout) const {
  SendContext& context = engine_->sending();
  EventLoop::Lock lock(context.loop);
  AwaitDone(context, lock, *state_, timeout);
  if (state_->failure) state_->failure->Raise();
}

std::vector<std::optional<Error>> Delivery::Outcomes(std::optional<Duration> timeout) const {
  SendContext& context = engine_->sending();
  EventLoop::Lock lock(context.loop);
  AwaitDone(context, lock, *state_, timeout);
  std::vector<std::optional<Error>> outcomes;
  outcomes.reserve(state_->receivers.size());
  for (const auto& receiver : state_->receivers) outcomes.push_back(receiver.failure);
  return outcomes;
}

void Delivery::OnDone(std::function<void(const std::optional<Error>&)> callback) const {
  SendContext& context = engine_->sending();
  std::optional<Error> failure;
  {
    const EventLoop::Lock lock(context.loop);
    if (!state_->done) {
      state_->callbacks.push_back(std::move(callback));
      return RequestAcks(context, *state_);
    }
    context.deliveries.MarkSeen(*state_);
    failure = state_->failure;
  }
  base::RunCallback(callback, failure);
}

}  // namespace tensorferry
