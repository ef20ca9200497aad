#pragma once

#include <functional>

#include "base/clock.h"

namespace tensorferry::base {

// Lets something other than a deadline end this thread's waits and copies, such as Ctrl-C in
// Python. Once `poll` has returned true, each wait ends as it would at its deadline.
class Interrupt {
 public:
  // `poll` is called every 50 ms of waiting, with no lock held. It may call the library.
  explicit Interrupt(std::function<bool()> poll);
  ~Interrupt();
  Interrupt(const Interrupt&) = delete;
  Interrupt& operator=(const Interrupt&) = delete;

  // When a wait must next stop to call Raised: never, if the thread has no Interrupt.
  static Time Due(Time now);
  // Makes the next Raised poll at once. It acts only on the main thread, which gets the signals.
  static void SuspectSignal();
  // Whether the thread has been interrupted. It calls `poll` if that is due.
  static bool Raised();
  // Throws Timeout if Raised. Long work calls this every few megabytes.
  static void Check();
  // Like Check, for the last moment at which a call can still be undone. A call that has taken some
  // milliseconds polls even if that is not due.
  static void CheckLast();

 private:
  std::function<bool()> poll_;
  Interrupt* outer_;
  Time began_ = kNever;  // The first wait or long copy.
  Time due_ = kNever;
  bool raised_ = false;
};

}  // namespace tensorferry::base
