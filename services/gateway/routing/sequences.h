#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "base/mutex.h"
#include "gateway/routing/dispatcher.h"

namespace tensorferry::gateway {

// Triton's sequences. The requests of each run one at a time, in the order in which they came, and
// share their replicas and their state. One that fails ends the sequence. Thread-safe.
class Sequences {
 public:
  struct Marks {
    std::string pipeline;
    std::string id;  // As the client's JSON would have it, since 7 and "7" differ.
    bool starts = false;
    bool ends = false;
  };

  // A request's place in its sequence.
  class Turn {
   public:
    // Unless the turn is due at once, `on_due` runs later. That is under a lock, so it may only
    // hand the news to another thread.
    Turn(Sequences& sequences, Marks marks, std::function<void()> on_due);
    // Unless Succeed has been called, this fails the sequence.
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    bool is_due() const;
    // Call this once it is due. Throws Failure if the sequence is not open, and cannot be started.
    std::shared_ptr<Affinity> Begin();
    // Whether an earlier request, which it must wait for, has yet to get all of its input.
    bool FollowsOpenInput() const;
    void SetInputOpen(bool is_open) { is_input_open_ = is_open; }
    void Succeed() { succeeded_ = true; }

   private:
    friend class Sequences;
    Sequences& sequences_;
    const Marks marks_;
    const std::function<void()> on_due_;
    bool succeeded_ = false;
    std::atomic<bool> is_input_open_{false};
  };

  Sequences(Dispatcher& dispatcher, const pipeline::GatewaySpec& limits)
      : dispatcher_(dispatcher), limits_(limits) {}

  // Ends those that have had no request for stall_timeout.
  void Tick(base::Time now);

 private:
  struct Sequence {
    std::deque<Turn*> turns;         // Null for a request that failed while it waited.
    std::shared_ptr<Affinity> open;  // Null before its start and after its end.
    base::Time last_used;
  };

  void Close(Sequence& sequence) TF_REQUIRES(mutex_);

  Dispatcher& dispatcher_;
  const pipeline::GatewaySpec& limits_;
  mutable base::Mutex mutex_;
  std::map<std::pair<std::string, std::string>, Sequence> all_ TF_GUARDED_BY(mutex_);
  std::uint32_t open_ TF_GUARDED_BY(mutex_) = 0;
};

}  // namespace tensorferry::gateway
