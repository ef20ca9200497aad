#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "base/fork.h"
#include "base/mutex.h"
#include "tensorferry/error.h"

namespace tensorferry::device {

// The end of one Transfer: the moment from which no device touches its memory. Thread-safe.
class Completion {
 public:
  using Callback = std::function<void(const std::optional<Error>&)>;

  // It starts with one part, and is done when every part has ended. `memory` is dropped just before
  // that, on any thread, so dropping it must be quick and run none of the user's code.
  explicit Completion(std::shared_ptr<const void> memory) : memory_(std::move(memory)) {}
  // Logs a failure that nobody has seen.
  ~Completion();

  void AddPart();
  void EndPart();
  // The block's bytes before `offset` have been written.
  void Reach(std::uint64_t offset);
  // The first failure counts.
  void Fail(const Error& error);

  // Holds what belongs to the user until it is done, and drops it where a callback would run.
  void Keep(std::vector<std::shared_ptr<const void>> owners);
  void OnDone(Callback callback);

  bool done() const { return WaitUntil(base::Time::min()); }
  // False at the deadline.
  bool WaitUntil(base::Time deadline) const;
  // What has been reached, once that is past `offset`. Nothing at the deadline, or once it is done.
  std::optional<std::uint64_t> AwaitProgress(std::uint64_t offset, base::Time deadline) const;
  // Throws the failure so far, if there is one.
  void RaiseFailure();
  // Says that the caller has given up with an error of its own, so a failure is not logged.
  void Abandon();

 private:
  // Throws Closed in a forked child, where the mutex may be locked for good.
  base::Mutex& CheckedMutex() const TF_RETURN_CAPABILITY(mutex_);

  mutable base::Mutex mutex_;
  mutable std::condition_variable ended_;
  std::size_t parts_ TF_GUARDED_BY(mutex_) = 1;
  std::uint64_t reached_ TF_GUARDED_BY(mutex_) = 0;
  std::shared_ptr<const void> memory_ TF_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<const void>> owners_ TF_GUARDED_BY(mutex_);
  std::vector<Callback> callbacks_ TF_GUARDED_BY(mutex_);
  std::optional<Error> failure_ TF_GUARDED_BY(mutex_);
  bool seen_ TF_GUARDED_BY(mutex_) = false;
  base::ForkStamp fork_stamp_;
};

}  // namespace tensorferry::device
