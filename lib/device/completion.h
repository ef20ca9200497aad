#pragma once

#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "base/fork.h"
#include "tensorferry/error.h"

namespace tensorferry::device {

// The end of one Transfer: the moment from which no device touches its memory. Thread-safe.
class Completion {
 public:
  using Callback = std::function<void(const std::optional<Error>&)>;

  // It starts with one part. `memory` is let go just before it is done, on any thread, so that must
  // be quick and run none of the user's code.
  explicit Completion(std::shared_ptr<const void> memory) : memory_(std::move(memory)) {}
  // Logs a failure that nobody has seen.
  ~Completion();

  void AddPart();
  void EndPart();
  // The first failure counts.
  void Fail(const Error& error);

  // Holds what belongs to the user until it is done, and drops it where a callback would run.
  void Keep(std::vector<std::shared_ptr<const void>> owners);
  void OnDone(Callback callback);

  bool done() const { return WaitUntil(base::Time::min()); }
  // False at the deadline.
  bool WaitUntil(base::Time deadline) const;
  // Throws the failure so far, if there is one.
  void RaiseFailure();
  // Nobody waits any more, and has been told so.
  void Abandon();

 private:
  std::unique_lock<std::mutex> Lock() const;

  mutable std::mutex mutex_;
  mutable std::condition_variable ended_;
  std::size_t parts_ = 1;
  std::shared_ptr<const void> memory_;
  std::vector<std::shared_ptr<const void>> owners_;
  std::vector<Callback> callbacks_;
  std::optional<Error> failure_;
  bool seen_ = false;
  base::ForkStamp fork_stamp_;
};

}  // namespace tensorferry::device
