#include "device/completion.h"

#include <utility>

#include "base/callback.h"
#include "base/log.h"
#include "io/background_queue.h"

namespace tensorferry::device {
namespace {

// The user's code may block, or start another copy, so it stays off the threads that end copies.
// A callback may be waiting for the memory that an owner holds.
struct UsersThreads {
  io::BackgroundQueue owners{"tf-owners", std::chrono::seconds(2)};
  io::BackgroundQueue callbacks{"tf-callback", std::chrono::seconds(2)};
};

}  // namespace

Completion::~Completion() {
  if (failure_ && !seen_) {
    base::Log(LogLevel::kError, "a copy failed, and nobody has seen it: {}", failure_->what());
  }
}

base::Mutex& Completion::CheckedMutex() const {
  if (fork_stamp_.inherited()) throw Closed("this copy belongs to the parent process");
  return mutex_;
}

void Completion::AddPart() {
  const base::MutexLock lock(CheckedMutex());
  ++parts_;
}

void Completion::EndPart() {
  base::MutexLock lock(CheckedMutex());
  if (--parts_ > 0) return;
  memory_ = nullptr;
  ended_.notify_all();
  if (owners_.empty() && callbacks_.empty()) return;
  seen_ = seen_ || !callbacks_.empty();
  std::function<void()> rest = [owners = std::move(owners_), callbacks = std::move(callbacks_),
                                failure = failure_]() mutable {
    owners.clear();
    if (callbacks.empty()) return;
    base::PerProcess<UsersThreads>().callbacks.Post([callbacks = std::move(callbacks), failure] {
      for (const Callback& callback : callbacks) base::RunCallback(callback, failure);
    });
  };
  lock.unlock();
  base::PerProcess<UsersThreads>().owners.Post(std::move(rest));
}

void Completion::Reach(std::uint64_t offset) {
  const base::MutexLock lock(CheckedMutex());
  if (failure_) return;
  reached_ = offset;
  ended_.notify_all();
}

std::optional<std::uint64_t> Completion::AwaitProgress(std::uint64_t offset,
                                                       base::Time deadline) const {
  base::MutexLock lock(CheckedMutex());
  ended_.wait_until(lock, deadline,
                    [&]() TF_REQUIRES(mutex_) { return parts_ == 0 || reached_ > offset; });
  return parts_ > 0 && reached_ > offset ? std::optional(reached_) : std::nullopt;
}

void Completion::Fail(const Error& error) {
  const base::MutexLock lock(CheckedMutex());
  if (!failure_) failure_ = error;
}

void Completion::Keep(std::vector<std::shared_ptr<const void>> owners) {
  std::erase(owners, nullptr);
  const base::MutexLock lock(CheckedMutex());
  if (parts_ > 0) owners_.swap(owners);
}

void Completion::OnDone(Callback callback) {
  base::MutexLock lock(CheckedMutex());
  if (parts_ > 0) return callbacks_.push_back(std::move(callback));
  seen_ = true;
  const std::optional<Error> failure = failure_;
  lock.unlock();
  base::RunCallback(callback, failure);
}

bool Completion::WaitUntil(base::Time deadline) const {
  base::MutexLock lock(CheckedMutex());
  return parts_ == 0 ||
         (deadline > base::Clock::now() &&
          ended_.wait_until(lock, deadline, [this]() TF_REQUIRES(mutex_) { return parts_ == 0; }));
}

void Completion::RaiseFailure() {
  const base::MutexLock lock(CheckedMutex());
  if (!failure_) return;
  seen_ = true;
  failure_->Raise();
}

void Completion::Abandon() {
  const base::MutexLock lock(CheckedMutex());
  seen_ = true;
}

}  // namespace tensorferry::device
