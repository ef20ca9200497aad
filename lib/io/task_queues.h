#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

namespace tensorferry::io {

// Runs what may block or take long, off the progress thread. Tasks with one key run in order, on a
// thread that exists while it has work. Tasks with different keys never wait for each other.
class TaskQueues {
 public:
  TaskQueues();

  // The task must not throw. If the system refuses a thread, the task stays queued until
  // StartMissing succeeds.
  void Post(const std::string& key, std::function<void()> task);
  // Tries again to start the threads that were refused. False if any is still missing.
  bool StartMissing();
  bool any_missing() const { return any_missing_; }

  // Whether the caller is one of these tasks.
  bool IsCalledByTask() const;

  // Waits for every task except the calling one and those queued behind it.
  void Finish();

 private:
  struct Shared;
  static void Run(Shared& shared, const std::string& key);

  void StartMissingLocked();

  std::shared_ptr<Shared> shared_;
  std::atomic<bool> any_missing_{false};
};

}  // namespace tensorferry::io
