#include "endpoint/receive/message_wait.h"

#include <fmt/core.h>

#include <utility>

#include "base/hot_path.h"
#include "base/text.h"
#include "endpoint/access.h"
#include "endpoint/tensors/packing.h"

namespace tensorferry::internal {

bool MessageWait::WaitForMessage(base::Time deadline) {
  EventLoop::Lock lock(context_.loop);
  lock.WaitUntil(
      deadline, [&]() TF_LOCKED { return (message_ = Take()).has_value(); }, topic_);
  if (!message_ && waiter_ != nullptr) context_.loop.waiters().Add(*waiter_, topic_);
  if (message_ && message_->gap) message_->gap->Raise();
  return message_.has_value();
}

void MessageWait::SetWaiter(Waiter* waiter) {
  Waiter* const last = std::exchange(waiter_, waiter);
  if (last == nullptr || last == waiter) return;
  const EventLoop::Lock lock(context_.loop);
  context_.loop.waiters().Remove(*last);
}

Message MessageWait::Open() {
  if (!has_tensors()) throw Corrupt("the ticket's owner answered a get without a message");
  const protocol::InboundMessage& message = message_.value();
  if (message.header->checksum) Verify(message);
  return Access::MakeMessage(
      {message.sender, message.header, message.payload, message.path, message.writable});
}

TF_RARE_PATH void MessageWait::Verify(const protocol::InboundMessage& message) {
  const protocol::MessageHeader& header = *message.header;
  try {
    const bool is_on_host = message.payload.kind != protocol::MemoryKind::kDevice;
    if (is_on_host && header.checksum == Checksum(header, message.payload)) return;
  } catch (const Timeout&) {
    PutBack();
    throw;
  }
  const Corrupt error(fmt::format("{} from {} fails its checksum at {}, on the path {}",
                                  header.Describe(), base::Quote(message.sender->name),
                                  base::Quote(context_.state.self.name), ToString(message.path)));
  const EventLoop::Lock lock(context_.loop);
  if (context_.state.phase < Phase::kStopping) context_.queue.ReportUnread(message, error);
  error.Raise();
}

std::optional<Message> MessageWait::TakeIfQuick() {
  {
    const EventLoop::Lock lock(context_.loop);
    message_ = Take();
    if (!message_) return std::nullopt;
    if (message_->gap) message_->gap->Raise();
    if (message_->header->checksum && message_->header->Cost() > protocol::kSmallMessageBytes) {
      Return(*std::exchange(message_, std::nullopt));
      return std::nullopt;
    }
  }
  return Open();
}

std::optional<Message> MessageWait::Poll(base::Time deadline) {
  return WaitForMessage(deadline) ? std::optional(Open()) : std::nullopt;
}

Message MessageWait::Await(base::Time deadline) {
  if (!WaitForMessage(deadline)) RaiseTimeout();
  return Open();
}

TF_RARE_PATH void MessageWait::RaiseTimeout() {
  const EventLoop::Lock lock(context_.loop);
  context_.state.RequirePhase();
  ExplainTimeout().Raise();
}

TF_RARE_PATH void MessageWait::PutBack() {
  const EventLoop::Lock lock(context_.loop);
  if (message_ && context_.state.phase < Phase::kStopping) Return(std::move(*message_));
  message_.reset();
}

}  // namespace tensorferry::internal
