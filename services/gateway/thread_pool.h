#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "base/mutex.h"

namespace tensorferry::gateway {

// A fixed number of threads that take tasks in order. Thread-safe.
class ThreadPool {
 public:
  ThreadPool(const char* name, int threads);
  ~ThreadPool() { Finish(); }
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  // The task must not throw.
  void Post(std::function<void()> task);
  // Runs the tasks that are left, and ends the threads.
  void Finish();

 private:
  void Run();

  base::Mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_ TF_GUARDED_BY(mutex_);
  bool finishing_ TF_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace tensorferry::gateway
