#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/mutex.h"
#include "io/poller.h"
#include "transport/ring/ring_transport.h"

namespace tensorferry::internal {

// Stands for "the endpoint's lock" in Clang's analysis, which cannot tell that the parts of one
// endpoint all refer to the same EventLoop. EventLoop::Lock acquires it.
class TF_CAPABILITY EndpointLock {};
inline EndpointLock endpoint_lock;
#define TF_LOCKED TF_REQUIRES(::tensorferry::internal::endpoint_lock)
#define TF_UNDER_LOCK TF_GUARDED_BY(::tensorferry::internal::endpoint_lock)

// An endpoint's one lock, and its progress thread. Whoever holds the lock drives the sockets and
// the protocol: a caller that sends or waits, or the progress thread when nobody else is there.
class EventLoop {
 public:
  struct Step {
    bool changed = false;  // Something that a caller may be waiting for.
    bool more = false;     // Call again at once.
    base::Time next = base::kNever;
  };

  class Driver {
   public:
    virtual ~Driver() = default;
    virtual void SetTime(base::Time now) = 0;
    // Does whatever is due, apart from the poller's handlers.
    virtual Step Advance() = 0;
    // These are as in RingTransport.
    virtual transport::RingTransport::RingList BeginSpin(Duration spin) = 0;
    virtual void EndSpin() = 0;
  };

  // Holds the lock. Before it lets go, it does whatever its holder has left to be done.
  class TF_SCOPED_CAPABILITY Lock {
   public:
    explicit Lock(EventLoop& loop) TF_ACQUIRE(endpoint_lock) TF_NO_THREAD_SAFETY_ANALYSIS;
    ~Lock() TF_RELEASE() TF_NO_THREAD_SAFETY_ANALYSIS;
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;

    // Waits, without the lock, until `done` holds. False at the deadline. `done` may throw.
    template <typename Done>
    bool WaitUntil(base::Time deadline, Done&& done) TF_NO_THREAD_SAFETY_ANALYSIS {
      while (!done()) {
        // An interrupted caller would drop what `done` takes.
        if (!Pause(deadline)) return !interrupted_ && done();
      }
      return true;
    }

    // Has the waiting callers look again.
    void Changed() TF_LOCKED { loop_.changed_ = true; }
    // Calls `watcher` once, under the lock, when they next do.
    void OnChange(std::function<void()> watcher) TF_LOCKED {
      loop_.watchers_.push_back(std::move(watcher));
    }
    base::Time now() const TF_LOCKED { return loop_.now_; }
    bool interrupted() const { return interrupted_; }

   private:
    friend class EventLoop;
    bool CheckInterrupt() TF_LOCKED;
    bool Pause(base::Time deadline) TF_LOCKED;
    bool Spin(base::Time deadline) TF_LOCKED;

    EventLoop& loop_;
    std::unique_lock<std::mutex> lock_;
    bool interrupted_ = false;
    base::Time spin_until_ = base::Time::min();
  };

  void Start(Driver& driver, Duration spin);
  // Ends the progress thread. After this, a Lock still locks and waits, but drives nothing.
  void Stop();

  io::Poller& poller() { return poller_; }
  // Whether the progress thread answers within two seconds.
  bool IsAlive();

 private:
  void Run();
  void ReadClock() TF_LOCKED;
  bool RunPending() TF_LOCKED;

  std::mutex mutex_;  // What `endpoint_lock` stands for.
  std::condition_variable changes_;
  io::Poller poller_;
  std::vector<std::function<void()>> watchers_ TF_UNDER_LOCK;
  Driver* driver_ TF_UNDER_LOCK = nullptr;
  base::Time now_ TF_UNDER_LOCK;
  base::Time timer_ TF_UNDER_LOCK = base::kNever;
  bool changed_ TF_UNDER_LOCK = false;
  bool caller_is_polling_ TF_UNDER_LOCK = false;
  Duration spin_ TF_UNDER_LOCK{0};
  bool caller_is_spinning_ TF_UNDER_LOCK = false;
  int sleepers_ TF_UNDER_LOCK = 0;
  std::atomic<bool> spinner_must_look_{false};
  std::atomic<std::uint64_t> iterations_{0};  // Of the progress thread.
  std::thread thread_;
};

}  // namespace tensorferry::internal
