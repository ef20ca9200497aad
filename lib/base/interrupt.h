#pragma once

#include <functional>

#include "base/clock.h"

namespace tensorferry::base {

// Lets something other than a deadline end this thread's waits and copies, such as Ctrl-C in
// Python. Once `ask` has said yes, each wait ends as it would at its deadline.
class Interrupt {
 public:
  // `ask` is called every 50 ms of waiting, with no lock held. It may call the library.
  explicit Interrupt(std::function<bool()> ask);
  ~Interrupt();
  Interrupt(const Interrupt&) = delete;
  Interrupt& operator=(const Interrupt&) = delete;

  // When a wait must next stop to call Raised: never, if the thread has no Interrupt.
  static Time Due(Time now);
  // Makes it due at once, if this is the main thread, to which signals go.
  static void SuspectSignal();
  // Asks, if that is due.
  static bool Raised();
  // For long work, every few megabytes: throws Timeout if Raised.
  static void Check();
  // For the last moment at which a call can still be undone. As Check, but a call that has taken
  // some milliseconds asks even if that is not due.
  static void CheckLast();

 private:
  std::function<bool()> ask_;
  Interrupt* outer_;
  Time began_ = kNever;  // The first wait or long copy.
  Time due_ = kNever;
  bool raised_ = false;
};

}  // namespace tensorferry::base
