#pragma once

#include <condition_variable>
#include <mutex>

namespace tensorferry::memory {

// The one lock over an endpoint's tiers. Nothing slow is done under it.
struct Monitor {
  std::mutex mutex;
  std::condition_variable room_changed;
};

// Lets go of a lock for a scope.
class Unlocked {
 public:
  explicit Unlocked(std::unique_lock<std::mutex>& lock) : lock_(lock) { lock_.unlock(); }
  ~Unlocked() { lock_.lock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  std::unique_lock<std::mutex>& lock_;
};

}  // namespace tensorferry::memory
