#pragma once

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "base/interrupt.h"

namespace tensorferry::gateway {

// Waits until `done`, `until` or this thread's base::Interrupt. Returns `done()`.
template <typename Done>
bool Await(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, base::Time until,
           const Done& done) {
  while (!done() && base::Clock::now() < until) {
    if (changed.wait_until(lock, std::min(until, base::Interrupt::Due(base::Clock::now())), done))
      break;
    lock.unlock();
    const bool raised = base::Interrupt::Raised();
    lock.lock();
    if (raised) break;
  }
  return done();
}

}  // namespace tensorferry::gateway
