#include "endpoint/receive/message_wait.h"

#include <fmt/core.h>

#include <utility>

#include "base/text.h"
#include "endpoint/access.h"
#include "endpoint/tensors/packing.h"

namespace tensorferry::internal {

bool MessageWait::WaitForLetter(base::Time deadline) {
  EventLoop::Section section(engine_.reactor());
  section.WaitUntil(deadline, [&] { return (letter_ = Take()).has_value(); });
  if (letter_ && letter_->gap) letter_->gap->Raise();
  return letter_.has_value();
}

Message MessageWait::Open() {
  if (!has_tensors()) throw Corrupt("the ticket's owner answered a get without a message");
  const protocol::InboundMessage& letter = letter_.value();
  const protocol::MessageHeader& contents = *letter.parcel.contents;
  bool intact = true;
  try {
    if (contents.checksum)
      intact = *contents.checksum == Checksum(contents, letter.parcel.payload.data);
  } catch (const Timeout&) {
    PutBack();
    throw;
  }
  if (intact)
    return Access::MakeMessage({letter.sender, letter.parcel, letter.path, letter.writable});

  const Corrupt error(fmt::format("{} from {} fails its checksum at {}, on the path {}",
                                  contents.Describe(), base::Quote(letter.sender->name),
                                  base::Quote(engine_.self().name), ToString(letter.path)));
  const EventLoop::Section section(engine_.reactor());
  if (engine_.phase() < Engine::Phase::kStopping) engine_.node().ReportUnread(letter, error);
  error.Raise();
}

std::optional<Message> MessageWait::Poll(base::Time deadline) {
  return WaitForLetter(deadline) ? std::optional(Open()) : std::nullopt;
}

Message MessageWait::Await(base::Time deadline) {
  if (!WaitForLetter(deadline)) RaiseTimeout();
  return Open();
}

void MessageWait::RaiseTimeout() {
  const EventLoop::Section section(engine_.reactor());
  engine_.RequirePhase();
  ExplainTimeout().Raise();
}

void MessageWait::PutBack() {
  const EventLoop::Section section(engine_.reactor());
  if (letter_ && engine_.phase() < Engine::Phase::kStopping) Return(std::move(*letter_));
  letter_.reset();
}

}  // namespace tensorferry::internal
