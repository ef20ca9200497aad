#pragma once

#include <optional>

#include "endpoint/engine.h"
#include "protocol/messages.h"
#include "tensorferry/message.h"

namespace tensorferry::internal {

// A receive or a get, from its call to its message. A thread waits on it once. An event loop asks
// it again after each change, without waiting, and so gets the same answers as the thread would.
// No method may be called under a section.
class MessageWait {
 public:
  virtual ~MessageWait() = default;
  MessageWait(const MessageWait&) = delete;
  MessageWait& operator=(const MessageWait&) = delete;

  // The message, or std::nullopt if there is none by `deadline`. A gap is thrown.
  std::optional<Message> Poll(base::Time deadline);
  // The same, but it throws Timeout instead.
  Message Await(base::Time deadline);
  // Undoes the call that returned the message, for a caller that was interrupted.
  void PutBack();

  // Whether it must be polled every few seconds even with no change, to keep a dial going.
  virtual bool is_dialling() const { return false; }

 protected:
  explicit MessageWait(Engine& engine) : engine_(engine) {}

  // Whether a letter has come by `deadline`.
  bool WaitForLetter(base::Time deadline);
  bool has_tensors() const { return letter_.has_value() && letter_->parcel.contents; }
  // Verifies that letter.
  Message Open();
  [[noreturn]] void RaiseTimeout();

  Engine& engine() const { return engine_; }

 private:
  // These three are called under a section.
  virtual std::optional<protocol::InboundMessage> Take() = 0;
  virtual void Return(protocol::InboundMessage letter) = 0;
  virtual Error ExplainTimeout() = 0;

  Engine& engine_;
  std::optional<protocol::InboundMessage> letter_;
};

}  // namespace tensorferry::internal
