#include "gateway/thread_pool.h"

#include <utility>

#include "base/thread.h"

namespace tensorferry::gateway {

ThreadPool::ThreadPool(const char* name, int threads) {
  try {
    while (std::ssize(threads_) < threads)
      threads_.push_back(base::StartThread(name, [this] { Run(); }));
  } catch (...) {
    Finish();
    throw;
  }
}

void ThreadPool::Post(std::function<void()> task) {
  const base::MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_one();
}

void ThreadPool::Finish() {
  base::MutexLock lock(mutex_);
  finishing_ = true;
  changed_.notify_all();
  lock.unlock();
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

void ThreadPool::Run() {
  while (true) {
    base::MutexLock lock(mutex_);
    changed_.wait(lock, [this]() TF_REQUIRES(mutex_) { return finishing_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace tensorferry::gateway
