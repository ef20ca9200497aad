#include <fmt/core.h>

#include <utility>

#include "base/callback.h"
#include "base/text.h"
#include "endpoint/access.h"
#include "endpoint/core.h"

namespace tensorferry {
namespace {

using internal::Engine;
using Section = internal::Reactor::Section;

void Hurry(Engine& engine, const internal::DeliveryState& state) {
  for (const protocol::PeerId peer : state.receivers) {
    protocol::Session* session = engine.node().Find(peer);
    if (session != nullptr && session->has_unsettled()) session->Hurry();
  }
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

void Delivery::WaitStaged(Patience timeout) const {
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

void Delivery::Wait(Patience timeout) const {
  Engine& engine = core_->engine();
  Section section(engine.reactor());
  if (!section.WaitUntil(engine.Deadline(timeout), [&] {
        if (!state_->done) Hurry(engine, *state_);
        return state_->done;
      })) {
    std::string slow;
    for (const protocol::PeerId peer : state_->receivers) {
      const protocol::Session* session = engine.node().Find(peer);
      if (session != nullptr && session->has_unsettled())
        slow += ", waiting for " + base::Quote(session->peer().name);
    }
    throw Timeout(fmt::format("the send is still under way{}", slow));
  }
  engine.deliveries().MarkSeen(*state_);
  if (state_->failure) state_->failure->Raise();
}

void Delivery::OnDone(std::function<void(const std::optional<Error>&)> callback) const {
  Engine& engine = core_->engine();
  {
    const Section section(engine.reactor());
    if (!state_->done) {
      state_->callbacks.push_back(std::move(callback));
      return Hurry(engine, *state_);
    }
    engine.deliveries().MarkSeen(*state_);
  }
  base::RunCallback(callback, state_->failure);
}

}  // namespace tensorferry
