#pragma once

#include <algorithm>
#include <condition_variable>

#include "base/interrupt.h"
#include "base/mutex.h"

namespace tensorferry::gateway {

// Waits until `done` holds, `until` passes or this thread's base::Interrupt is raised. Returns
// `done()`. The lock analysis is off because it cannot tell which mutex `lock` holds.
template <typename Done>
bool Await(std::condition_variable& changed, base::MutexLock& lock, base::Time until,
           const Done& done) TF_NO_THREAD_SAFETY_ANALYSIS {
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
