#include "memory/chores.h"

#include <utility>

#include "base/thread.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {

void Chores::Post(std::function<void()> job) {
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    if (posted_++ != done_) return;
  }
  try {
    base::StartThread(thread_name_, [this] { Run(); }).detach();
  } catch (const Exhausted&) {
    Run();
  }
}

void Chores::Await() {
  std::unique_lock lock(mutex_);
  progressed_.wait(lock, [this, goal = posted_] { return done_ >= goal; });
}

void Chores::Run() {
  std::unique_lock lock(mutex_);
  while (!jobs_.empty()) {
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
    job = nullptr;
    lock.lock();
    ++done_;
    progressed_.notify_all();
  }
}

}  // namespace tensorferry::memory
