#include "io/task_queues.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <utility>

#include "base/log.h"
#include "base/mutex.h"
#include "base/thread.h"
#include "tensorferry/error.h"

namespace tensorferry::io {
namespace {

constexpr auto kIdleLife = std::chrono::seconds(2);

thread_local const void* running_for = nullptr;

}  // namespace

// Shared with the threads: a callback may destroy the endpoint that it runs on.
struct TaskQueues::Shared {
  struct Queue {
    std::deque<std::function<void()>> tasks;
    std::condition_variable wake;
    std::thread thread;
    bool started = false;
  };

  base::Mutex mutex;
  std::condition_variable queue_ended;
  std::map<std::string, Queue> queues TF_GUARDED_BY(mutex);
  std::thread last_ended TF_GUARDED_BY(mutex);  // Each thread that ends joins the one before it.
  bool finishing TF_GUARDED_BY(mutex) = false;

  ~Shared() {
    if (last_ended.joinable()) last_ended.detach();
  }
};

TaskQueues::TaskQueues() : shared_(std::make_shared<Shared>()) {}

void TaskQueues::Post(const std::string& key, std::function<void()> task) {
  const base::MutexLock lock(shared_->mutex);
  Shared::Queue& queue = shared_->queues[key];
  queue.tasks.push_back(std::move(task));
  queue.wake.notify_one();
  if (!queue.started) StartMissingLocked();
}

bool TaskQueues::StartMissing() {
  if (!any_missing_) return true;
  const base::MutexLock lock(shared_->mutex);
  StartMissingLocked();
  return !any_missing_;
}

void TaskQueues::StartMissingLocked() try {
  shared_->mutex.AssertHeld();
  for (auto& [key, queue] : shared_->queues) {
    if (queue.started) continue;
    queue.thread =
        base::StartThread("tf-worker", [shared = shared_, own = key] { Run(*shared, own); });
    queue.started = true;
  }
  any_missing_ = false;
} catch (const Exhausted& error) {
  if (!any_missing_.exchange(true))
    base::Log(LogLevel::kWarning, "work is delayed: {}", error.what());
}

bool TaskQueues::IsCalledByTask() const { return running_for == shared_.get(); }

void TaskQueues::Run(Shared& shared, const std::string& key) {
  const void* const outer = std::exchange(running_for, &shared);
  base::MutexLock lock(shared.mutex);
  Shared::Queue& queue = shared.queues.at(key);
  while (true) {
    queue.wake.wait_for(lock, kIdleLife, [&]() TF_REQUIRES(shared.mutex) {
      return !queue.tasks.empty() || shared.finishing;
    });
    if (queue.tasks.empty()) break;
    std::function<void()> task = std::move(queue.tasks.front());
    queue.tasks.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
  }
  std::thread before = std::exchange(shared.last_ended, std::move(queue.thread));
  running_for = outer;
  shared.queues.erase(key);
  shared.queue_ended.notify_all();
  lock.unlock();
  if (before.joinable()) before.join();
}

void TaskQueues::Finish() {
  const std::size_t own = IsCalledByTask() ? 1 : 0;
  base::MutexLock lock(shared_->mutex);
  shared_->finishing = true;
  for (auto& [key, queue] : shared_->queues) queue.wake.notify_one();
  while (shared_->queues.size() > own) {
    const auto missing = std::find_if(shared_->queues.begin(), shared_->queues.end(),
                                      [](const auto& entry) { return !entry.second.started; });
    if (missing == shared_->queues.end()) {
      shared_->queue_ended.wait(lock);
      continue;
    }
    missing->second.started = true;
    const std::string key = missing->first;
    lock.unlock();
    Run(*shared_, key);
    lock.lock();
  }
  std::thread last = std::move(shared_->last_ended);
  lock.unlock();
  if (last.joinable()) last.join();
}

}  // namespace tensorferry::io
