#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>

#include "base/fork.h"
#include "base/mutex.h"

namespace tensorferry::memory {

// Runs the jobs that free unused pages of abandoned segments, on a thread that exists only while
// there are some. Thread-safe.
class Trimmer {
 public:
  enum class Result : std::uint8_t {
    kFinished,  // The job is dropped.
    kIdle,      // It runs again after Wake.
    kBlocked,   // Another process holds pages. It runs again after Wake or a pause.
  };
  using Job = std::function<Result()>;

  static Trimmer& Get() { return base::PerProcess<Trimmer>(); }

  void Add(Job job);
  // Makes every job run once more. It is quick.
  void Wake();

 private:
  void Run();

  base::Mutex mutex_;
  std::condition_variable woken_;
  std::list<Job> jobs_ TF_GUARDED_BY(mutex_);
  bool due_ TF_GUARDED_BY(mutex_) = false;
  bool running_ TF_GUARDED_BY(mutex_) = false;
};

}  // namespace tensorferry::memory
