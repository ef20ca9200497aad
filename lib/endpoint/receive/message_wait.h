#pragma once

#include <optional>

#include "endpoint/event_loop.h"
#include "endpoint/peers/peer_finder.h"
#include "protocol/inbox/receive_queue.h"
#include "protocol/tickets/ticket_calls.h"
#include "tensorferry/message.h"

namespace tensorferry::internal {

// What receives and gets work with.
struct ReceiveContext {
  const EndpointState& state;
  EventLoop& loop;
  PeerFinder& finder TF_UNDER_LOCK;
  PeerTable& peers TF_UNDER_LOCK;
  const protocol::SessionTable& sessions TF_UNDER_LOCK;
  protocol::RequestTable& requests TF_UNDER_LOCK;
  protocol::ReceiveQueue& queue TF_UNDER_LOCK;
  protocol::TicketCalls& ticket_calls TF_UNDER_LOCK;
};

// A receive or a get, from its call to its message. A thread waits on it once. An event loop asks
// it again whenever it is woken, without waiting, and so gets the same answers as the thread would.
// Call it without the endpoint's lock.
class MessageWait {
 public:
  virtual ~MessageWait() = default;
  MessageWait(const MessageWait&) = delete;
  MessageWait& operator=(const MessageWait&) = delete;

  // The message, if that takes neither a wait nor a long checksum. A gap is thrown.
  std::optional<Message> TakeIfQuick();
  // The message, or std::nullopt if there is none by `deadline`. A gap is thrown.
  std::optional<Message> Poll(base::Time deadline);
  // The same, but it throws Timeout instead.
  Message Await(base::Time deadline);
  // What the last call has taken, even if it then threw.
  const std::optional<protocol::InboundMessage>& taken() const { return message_; }
  // Undoes the call that returned the message or threw the gap, for a caller that was interrupted.
  void PutBack();

  // From now on, a call that finds nothing has `waiter` woken when another may. Null ends that, and
  // must come before the waiter is destroyed.
  void SetWaiter(Waiter* waiter);

  // Whether it must be polled every few seconds even with no change, to keep a dial going.
  virtual bool is_dialling() const { return false; }

 protected:
  explicit MessageWait(ReceiveContext& context) : context_(context) {}

  // Whether a message has come by `deadline`.
  bool WaitForMessage(base::Time deadline);
  bool has_tensors() const { return message_.has_value() && message_->header; }
  // Verifies that message.
  Message Open();
  [[noreturn]] void RaiseTimeout();

  ReceiveContext& context_;
  Topic topic_;  // What it waits for.

 private:
  virtual std::optional<protocol::InboundMessage> Take() TF_LOCKED = 0;
  virtual void Return(protocol::InboundMessage message) TF_LOCKED = 0;
  virtual Error ExplainTimeout() TF_LOCKED = 0;

  void Verify(const protocol::InboundMessage& message);

  std::optional<protocol::InboundMessage> message_;
  Waiter* waiter_ = nullptr;
};

}  // namespace tensorferry::internal
