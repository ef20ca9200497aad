#include "memory/arena/trimmer.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "base/thread.h"
#include "tensorferry/config.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {
namespace {

constexpr Duration kShortestPause = std::chrono::milliseconds(20);
constexpr Duration kLongestPause = std::chrono::seconds(2);

}  // namespace

void Trimmer::Add(Job job) {
  {
    const base::MutexLock lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  Wake();
}

void Trimmer::Wake() {
  const base::MutexLock lock(mutex_);
  due_ = true;
  woken_.notify_one();
  if (running_ || jobs_.empty()) return;
  try {
    base::StartThread("tf-trim", [this] { Run(); }).detach();
    running_ = true;
  } catch (const Exhausted&) {
    // The next call tries again.
  }
}

void Trimmer::Run() {
  base::MutexLock lock(mutex_);
  for (Duration pause = kShortestPause; !jobs_.empty();) {
    lock.unlock();
    // Views tend to be dropped many at a time, and one pass then serves them all.
    std::this_thread::sleep_for(kShortestPause);
    lock.lock();
    pause = std::exchange(due_, false) ? kShortestPause : std::min(2 * pause, kLongestPause);
    std::list<Job> jobs = std::exchange(jobs_, {});
    lock.unlock();
    bool blocked = false;
    jobs.remove_if([&](const Job& job) {
      const Result result = job();
      blocked = blocked || result == Result::kBlocked;
      return result == Result::kFinished;
    });
    lock.lock();
    jobs_.splice(jobs_.end(), jobs);
    if (blocked) {
      woken_.wait_for(lock, pause, [this]() TF_REQUIRES(mutex_) { return due_; });
    } else {
      woken_.wait(lock, [this]() TF_REQUIRES(mutex_) { return due_ || jobs_.empty(); });
    }
  }
  running_ = false;
}

}  // namespace tensorferry::memory
