#include "io/task_queues.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "base/log.h"
#include "base/thread.h"
#include "tensorferry/error.h"

namespace tensorferry::io {
namespace {

constexpr auto kIdleLife = std::chrono::seconds(2);

thread_local const void* running_for = nullptr;

}  // namespace

// Shared with the threads: a callback may destroy the endpoint that it runs on.
struct TaskQueues::Shared {
  struct Strand {
    std::deque<std::function<void()>> tasks;
    std::condition_variable wake;
    std::thread thread;
    bool started = false;
  };

  std::mutex mutex;
  std::condition_variable strand_ended;
  std::map<std::string, Strand> task_queues;
  std::thread last_ended;  // Each thread that ends joins the one before it.
  bool finishing = false;

  ~Shared() {
    if (last_ended.joinable()) last_ended.detach();
  }
};

TaskQueues::TaskQueues() : shared_(std::make_shared<Shared>()) {}

void TaskQueues::Post(const std::string& key, std::function<void()> task) {
  const std::lock_guard lock(shared_->mutex);
  Shared::Strand& strand = shared_->task_queues[key];
  strand.tasks.push_back(std::move(task));
  strand.wake.notify_one();
  if (!strand.started) StartMissingLocked();
}

bool TaskQueues::StartMissing() {
  if (!any_missing_) return true;
  const std::lock_guard lock(shared_->mutex);
  StartMissingLocked();
  return !any_missing_;
}

void TaskQueues::StartMissingLocked() try {
  for (auto& [key, strand] : shared_->task_queues) {
    if (strand.started) continue;
    strand.thread =
        base::StartThread("tf-worker", [shared = shared_, own = key] { Run(*shared, own); });
    strand.started = true;
  }
  any_missing_ = false;
} catch (const Exhausted& error) {
  if (!any_missing_.exchange(true))
    base::Log(LogLevel::kWarning, "work is delayed: {}", error.what());
}

bool TaskQueues::IsCalledByTask() const { return running_for == shared_.get(); }

void TaskQueues::Run(Shared& shared, const std::string& key) {
  const void* const outer = std::exchange(running_for, &shared);
  std::unique_lock lock(shared.mutex);
  Shared::Strand& strand = shared.task_queues.at(key);
  while (true) {
    strand.wake.wait_for(lock, kIdleLife,
                         [&] { return !strand.tasks.empty() || shared.finishing; });
    if (strand.tasks.empty()) break;
    std::function<void()> task = std::move(strand.tasks.front());
    strand.tasks.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
  }
  std::thread before = std::exchange(shared.last_ended, std::move(strand.thread));
  running_for = outer;
  shared.task_queues.erase(key);
  shared.strand_ended.notify_all();
  lock.unlock();
  if (before.joinable()) before.join();
}

void TaskQueues::Finish() {
  const std::size_t own = IsCalledByTask() ? 1 : 0;
  std::unique_lock lock(shared_->mutex);
  shared_->finishing = true;
  for (auto& [key, strand] : shared_->task_queues) strand.wake.notify_one();
  while (shared_->task_queues.size() > own) {
    const auto missing = std::find_if(shared_->task_queues.begin(), shared_->task_queues.end(),
                                      [](const auto& entry) { return !entry.second.started; });
    if (missing == shared_->task_queues.end()) {
      shared_->strand_ended.wait(lock);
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
