#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>

#include "base/mutex.h"
#include "tensorferry/config.h"

namespace tensorferry::io {

// Runs jobs in order on a thread that exists only while there are some. The thread is detached, so
// an object of this class must never be destroyed: keep it in base::PerProcess. Work that must end
// with its endpoint belongs in TaskQueues.
class BackgroundQueue {
 public:
  // An idle thread ends after `linger`.
  explicit BackgroundQueue(const char* thread_name, Duration linger = {})
      : thread_name_(thread_name), linger_(linger) {}

  // The job is also destroyed on that thread. If the system refuses a thread, the caller runs the
  // job.
  void Post(std::function<void()> job);

  // Waits for the jobs posted so far.
  void Await();

 private:
  void Run(Duration linger);

  const char* thread_name_;
  Duration linger_;
  base::Mutex mutex_;
  std::condition_variable job_posted_;
  std::condition_variable progressed_;
  std::deque<std::function<void()>> jobs_ TF_GUARDED_BY(mutex_);
  bool running_ TF_GUARDED_BY(mutex_) = false;
  std::uint64_t posted_ TF_GUARDED_BY(mutex_) = 0;
  std::uint64_t done_ TF_GUARDED_BY(mutex_) = 0;
};

}  // namespace tensorferry::io
