#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>

#include "base/mutex.h"

namespace tensorferry::memory {

// Counts the device copies that rely on one registration.
class UseCount {
 public:
  // The use lasts until the last reference to the result is dropped, which is quick and may happen
  // on any thread. Returns null while new uses are blocked.
  static std::shared_ptr<void> Begin(const std::shared_ptr<UseCount>& uses) {
    const base::MutexLock lock(uses->mutex_);
    if (uses->blocks_ > 0) return nullptr;
    ++uses->count_;
    return {uses.get(), [uses](void*) { uses->End(); }};
  }

  // Blocks new uses until the matching Unblock. Returns whether any use is left.
  bool Block() {
    const base::MutexLock lock(mutex_);
    ++blocks_;
    return count_ > 0;
  }

  void Unblock() {
    const base::MutexLock lock(mutex_);
    --blocks_;
  }

  void AwaitNone() {
    base::MutexLock lock(mutex_);
    none_.wait(lock, [this]() TF_REQUIRES(mutex_) { return count_ == 0; });
  }

 private:
  void End() {
    const base::MutexLock lock(mutex_);
    if (--count_ == 0) none_.notify_all();
  }

  base::Mutex mutex_;
  std::condition_variable none_;
  std::uint64_t count_ TF_GUARDED_BY(mutex_) = 0;
  int blocks_ TF_GUARDED_BY(mutex_) = 0;
};

}  // namespace tensorferry::memory
