#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>

namespace tensorferry::memory {

// Counts the device copies that rely on one registration.
class Uses {
 public:
  // The use lasts until its last copy is dropped, which is quick and may be on any thread. Null
  // while it is shut.
  static std::shared_ptr<void> Begin(const std::shared_ptr<Uses>& uses) {
    const std::lock_guard lock(uses->mutex_);
    if (uses->shut_ > 0) return nullptr;
    ++uses->count_;
    return {uses.get(), [uses](void*) { uses->End(); }};
  }

  // Returns whether any use is left. Each call needs its Reopen.
  bool Shut() {
    const std::lock_guard lock(mutex_);
    ++shut_;
    return count_ > 0;
  }

  void Reopen() {
    const std::lock_guard lock(mutex_);
    --shut_;
  }

  void AwaitNone() {
    std::unique_lock lock(mutex_);
    none_.wait(lock, [this] { return count_ == 0; });
  }

 private:
  void End() {
    const std::lock_guard lock(mutex_);
    if (--count_ == 0) none_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable none_;
  std::uint64_t count_ = 0;
  int shut_ = 0;
};

}  // namespace tensorferry::memory
