#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>

#include "base/fork.h"

namespace tensorferry::memory {

// Runs the jobs that free unused pages of abandoned segments, on a thread that exists only while
// there are some. Thread-safe.
class Trimmer {
 public:
  enum class Result : std::uint8_t {
    kFinished,  // The job is dropped.
    kIdle,      // It runs again after Wake.
    kBlocked,   // By another process, which sends no signal. It also runs again after a pause.
  };
  using Job = std::function<Result()>;

  static Trimmer& Get() { return base::PerProcess<Trimmer>(); }

  void Add(Job job);
  // Has every job run once more. It is quick.
  void Wake();

 private:
  void Run();

  std::mutex mutex_;
  std::condition_variable woken_;
  std::list<Job> jobs_;
  bool due_ = false;
  bool running_ = false;
};

}  // namespace tensorferry::memory
