#include "io/background_queue.h"

#include <utility>

#include "base/thread.h"
#include "tensorferry/error.h"

namespace tensorferry::io {

void BackgroundQueue::Post(std::function<void()> job) {
  {
    const base::MutexLock lock(mutex_);
    jobs_.push_back(std::move(job));
    ++posted_;
    if (std::exchange(running_, true)) return job_posted_.notify_one();
  }
  try {
    base::StartThread(thread_name_, [this] { Run(linger_); }).detach();
  } catch (const Exhausted&) {
    Run({});
  }
}

void BackgroundQueue::Await() {
  base::MutexLock lock(mutex_);
  progressed_.wait(lock, [this, goal = posted_]() TF_REQUIRES(mutex_) { return done_ >= goal; });
}

void BackgroundQueue::Run(Duration linger) {
  base::MutexLock lock(mutex_);
  while (
      job_posted_.wait_for(lock, linger, [this]() TF_REQUIRES(mutex_) { return !jobs_.empty(); })) {
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
    job = nullptr;
    lock.lock();
    ++done_;
    progressed_.notify_all();
  }
  running_ = false;
}

}  // namespace tensorferry::io
