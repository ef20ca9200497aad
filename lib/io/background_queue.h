#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

#include "tensorferry/config.h"

namespace tensorferry::io {

// Runs jobs in order on a thread that exists only while there are some. The thread is detached, so
// an object of this class must never be destroyed: keep it in base::PerProcess.
class BackgroundQueue {
 public:
  // The thread waits for `linger` for another job before it ends.
  explicit BackgroundQueue(const char* thread_name, Duration linger = {})
      : thread_name_(thread_name), linger_(linger) {}

  // The job is also destroyed on that thread. If the system refuses a thread, it all happens here.
  void Post(std::function<void()> job);

  // Waits for the jobs posted so far.
  void Await();

 private:
  void Run(Duration linger);

  const char* thread_name_;
  Duration linger_;
  std::mutex mutex_;
  std::condition_variable job_posted_;
  std::condition_variable progressed_;
  std::deque<std::function<void()>> jobs_;
  bool running_ = false;
  std::uint64_t posted_ = 0;
  std::uint64_t done_ = 0;
};

}  // namespace tensorferry::io
