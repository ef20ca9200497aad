#include "endpoint/tickets/ticket_call.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "protocol/codec.h"
#include "protocol/limits.h"

namespace tensorferry::internal {
namespace {

Target OwnerOf(const protocol::TicketId& ticket) {
  return Peer{.address = ticket.address, .instance = ticket.owner};
}

}  // namespace

TicketCall::TicketCall(Engine& engine, const Target& owner, protocol::Ask ask)
    : MessageWait(engine), owner_(owner, engine.self().group), ask_(std::move(ask)) {
  protocol::CheckName("key", ask_.key);
  if (ask_.select.size() > protocol::kMaxTensors) {
    throw InvalidArgument(fmt::format("{} tensors are selected, and the limit is {}",
                                      ask_.select.size(), protocol::kMaxTensors));
  }
  for (const Selection& selection : ask_.select) protocol::CheckName("tensor name", selection.name);
}

TicketCall::TicketCall(Engine& engine, std::string_view ticket, protocol::Ask ask)
    : TicketCall(engine, OwnerOf(protocol::DecodeTicket(ticket)), std::move(ask)) {
  ask_.ticket = protocol::DecodeTicket(ticket).id;
}

TicketCall::~TicketCall() {
  if (call_ == 0 || answered_ || fork_stamp_.inherited()) return;
  const EventLoop::Section section(engine().reactor());
  engine().node().Abandon(call_);
}

std::optional<protocol::InboundMessage> TicketCall::Take() {
  protocol::Node& node = engine().node();
  if (call_ == 0) {
    engine().RequirePhase();
    protocol::Session* session = owner_.Reach(engine());
    if (session == nullptr) return std::nullopt;
    call_ = node.Call(*session, ask_);
  }
  auto answer = node.TakeAnswer(call_);
  answered_ = answer.has_value();
  // Closing fails every call as if its owner had been lost.
  if (!answer || answer->gap) engine().RequirePhase();
  return answer;
}

void TicketCall::Return(protocol::InboundMessage letter) {
  engine().node().KeepForRetry(ask_, std::move(letter));
}

Error TicketCall::ExplainTimeout() {
  const std::string what =
      ask_.ticket != 0 ? fmt::format("ticket {}", ask_.ticket) : "the key " + base::Quote(ask_.key);
  if (call_ != 0)
    return Timeout(fmt::format("{} has not come from {} in time", what, owner_.Quoted()));
  const Error error = owner_.Unreached(engine());
  return {error.code(), fmt::format("cannot ask for {}: {}", what, error.what())};
}

void TicketCall::AwaitAnswer(base::Time deadline) {
  if (!WaitForLetter(deadline)) RaiseTimeout();
}

std::optional<Message> TicketCall::AwaitIfPut(base::Time deadline) {
  constexpr Duration kTimeToConnect = std::chrono::milliseconds(20);
  {
    EventLoop::Section section(engine().reactor());
    engine().RequirePhase();
    if (owner_.IsAbsent(engine())) return std::nullopt;
    const auto reached = [&] {
      engine().RequirePhase();
      return owner_.Reach(engine()) != nullptr;
    };
    if (!section.WaitUntil(std::min(deadline, section.now() + kTimeToConnect), reached))
      return std::nullopt;
  }
  AwaitAnswer(deadline);
  return has_tensors() ? std::optional(Open()) : std::nullopt;
}

}  // namespace tensorferry::internal
