#include "base/interrupt.h"

#include <utility>

#include "base/thread.h"
#include "tensorferry/error.h"

namespace tensorferry::base {
namespace {

constexpr Duration kPollInterval = std::chrono::milliseconds(50);
// Polling may have to wait for Python's GIL, which a shorter call should not pay for.
constexpr Duration kLeastTimeForLastPoll = std::chrono::milliseconds(5);

thread_local Interrupt* innermost = nullptr;

}  // namespace

Interrupt::Interrupt(std::function<bool()> poll)
    : poll_(std::move(poll)), outer_(std::exchange(innermost, this)) {}

Interrupt::~Interrupt() { innermost = outer_; }

Time Interrupt::Due(Time now) {
  if (innermost == nullptr) return kNever;
  if (innermost->began_ == kNever) innermost->began_ = now;
  if (innermost->due_ == kNever) innermost->due_ = now + kPollInterval;
  return innermost->due_;
}

void Interrupt::SuspectSignal() {
  if (innermost != nullptr && IsFirstThread()) innermost->due_ = Time::min();
}

bool Interrupt::Raised() {
  Interrupt* const self = innermost;
  if (self == nullptr) return false;
  if (const Time now = Clock::now(); self->raised_ || now < Due(now)) return self->raised_;
  innermost = nullptr;
  self->raised_ = self->poll_();
  innermost = self;
  if (!self->raised_) self->due_ = Clock::now() + kPollInterval;
  return self->raised_;
}

void Interrupt::Check() {
  if (Raised()) throw Timeout("the call was interrupted, and has had no effect");
}

void Interrupt::CheckLast() {
  if (innermost == nullptr || innermost->began_ == kNever) return;
  if (Clock::now() - innermost->began_ >= kLeastTimeForLastPoll) SuspectSignal();
  Check();
}

}  // namespace tensorferry::base
