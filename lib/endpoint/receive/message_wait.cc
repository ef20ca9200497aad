#include "endpoint/receive/message_wait.h"

#include <fmt/core.h>

#include <utility>

#include "base/text.h"
#include "endpoint/access.h"
#include "endpoint/tensors/packing.h"

namespace tensorferry::internal {

bool MessageWait::WaitForMessage(base::Time deadline) {
  EventLoop::Lock lock(context_.loop);
  lock.WaitUntil(deadline, [&]() TF_LOCKED { return (message_ = Take()).has_value(); });
  if (message_ && message_->gap) message_->gap->Raise();
  return message_.has_value();
}

Message MessageWait::Open() {
  if (!has_tensors()) throw Corrupt("the ticket's owner answered a get without a message");
  const protocol::InboundMessage& message = message_.value();
  const protocol::MessageHeader& header = *message.header;
  bool intact = true;
  try {
    if (header.checksum) intact = *header.checksum == Checksum(header, message.payload.data);
  } catch (const Timeout&) {
    PutBack();
    throw;
  }
  if (intact)
    return Access::MakeMessage(
        {message.sender, message.header, message.payload, message.path, message.writable});

  const Corrupt error(fmt::format("{} from {} fails its checksum at {}, on the path {}",
                                  header.Describe(), base::Quote(message.sender->name),
                                  base::Quote(context_.state.self.name), ToString(message.path)));
  const EventLoop::Lock lock(context_.loop);
  if (context_.state.phase < Phase::kStopping) context_.queue.ReportUnread(message, error);
  error.Raise();
}

std::optional<Message> MessageWait::Poll(base::Time deadline) {
  return WaitForMessage(deadline) ? std::optional(Open()) : std::nullopt;
}

Message MessageWait::Await(base::Time deadline) {
  if (!WaitForMessage(deadline)) RaiseTimeout();
  return Open();
}

void MessageWait::RaiseTimeout() {
  const EventLoop::Lock lock(context_.loop);
  context_.state.RequirePhase();
  ExplainTimeout().Raise();
}

void MessageWait::PutBack() {
  const EventLoop::Lock lock(context_.loop);
  if (message_ && context_.state.phase < Phase::kStopping) Return(std::move(*message_));
  message_.reset();
}

}  // namespace tensorferry::internal
