#include <fmt/core.h>

#include <utility>

#include "base/callback.h"
#include "base/text.h"
#include "endpoint/access.h"
#include "endpoint/core.h"

namespace tensorferry {
namespace {

using internal::Engine;
using Section = internal::EventLoop::Section;

void RequestAck(Engine& engine, const internal::DeliveryState& state) {
  for (const auto& receiver : state.receivers) {
    protocol::Session* session = engine.node().Find(receiver.post.peer);
    if (session != nullptr && session->has_unsettled()) session->RequestAck();
  }
}

// Afterwards, its failure counts as seen.
void AwaitDone(Engine& engine, Section& section, const internal::DeliveryState& state,
               std::optional<Duration> timeout) {
  if (!section.WaitUntil(engine.Deadline(timeout), [&] {
        if (!state.done) RequestAck(engine, state);
        return state.done;
      })) {
    std::string slow;
    for (const auto& receiver : state.receivers) {
      const protocol::Session* session = engine.node().Find(receiver.post.peer);
      if (session != nullptr && session->has_unsettled())
        slow += ", waiting for " + base::Quote(session->peer().name);
    }
    throw Timeout(fmt::format("the send is still under way{}", slow));
  }
  engine.deliveries().MarkSeen(state);
}

}  // namespace

Delivery internal::Access::MakeDelivery(std::shared_ptr<Core> core,
                                        std::shared_ptr<DeliveryState> state) {
  Delivery delivery;
  delivery.core_ = std::move(core);
  delivery.state_ = std::move(state);
  return delivery;
}

bool Delivery::staged() const {
  const Section section(core_->engine().reactor());
  return state_->staged;
}

void Delivery::WaitStaged(std::optional<Duration> timeout) const {
  Engine& engine = core_->engine();
  Section section(engine.reactor());
  if (!section.WaitUntil(engine.Deadline(timeout), [&] { return state_->staged; })) {
    throw Timeout("the send has yet to copy its tensors, and is still under way");
  }
}

bool Delivery::done() const {
  const Section section(core_->engine().reactor());
  return state_->done;
}

void Delivery::Wait(std::optional<Duration> timeout) const {
  Engine& engine = core_->engine();
  Section section(engine.reactor());
  AwaitDone(engine, section, *state_, timeout);
  if (state_->failure) state_->failure->Raise();
}

std::vector<std::optional<Error>> Delivery::Outcomes(std::optional<Duration> timeout) const {
  Engine& engine = core_->engine();
  Section section(engine.reactor());
  AwaitDone(engine, section, *state_, timeout);
  std::vector<std::optional<Error>> outcomes;
  outcomes.reserve(state_->receivers.size());
  for (const auto& receiver : state_->receivers) outcomes.push_back(receiver.failure);
  return outcomes;
}

void Delivery::OnDone(std::function<void(const std::optional<Error>&)> callback) const {
  Engine& engine = core_->engine();
  std::optional<Error> failure;
  {
    const Section section(engine.reactor());
    if (!state_->done) {
      state_->callbacks.push_back(std::move(callback));
      return RequestAck(engine, *state_);
    }
    engine.deliveries().MarkSeen(*state_);
    failure = state_->failure;
  }
  base::RunCallback(callback, failure);
}

}  // namespace tensorferry
