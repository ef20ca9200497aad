#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>

#include "base/clock.h"
#include "base/mutex.h"
#include "endpoint/waiters.h"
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
    bool more = false;               // Advance is needed at once.
    base::Time next = base::kNever;  // Otherwise, no later than this.
  };

  class Driver {
   public:
    virtual ~Driver() = default;
    virtual void SetTime(base::Time now) = 0;
    // Does whatever is due, apart from the poller's handlers.
    virtual Step Advance() = 0;
    // When Advance is next needed. This is asked at every unlock, so it must be quick.
    virtual Step Outlook() = 0;
    // A caller has to wait, so nothing may be held back for a batch.
    virtual void EndBursts() = 0;
    // These are as in RingTransport.
    virtual transport::RingTransport::RingList BeginSpin(Duration spin) = 0;
    virtual void EndSpin() = 0;
  };

  // Holds the lock. Letting go runs the event loop only if the holder has left it work, which an
  // ordinary send or receive does not.
  class TF_SCOPED_CAPABILITY Lock {
   public:
    explicit Lock(EventLoop& loop) TF_ACQUIRE(endpoint_lock) TF_NO_THREAD_SAFETY_ANALYSIS;
    ~Lock() TF_RELEASE() TF_NO_THREAD_SAFETY_ANALYSIS;
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;

    // Waits, without the lock, until `done` holds. False at the deadline. `done` is asked again
    // when `topic` is woken, and may throw or change it.
    template <typename Done>
    bool WaitUntil(base::Time deadline, Done&& done,
                   const Topic& topic = {}) TF_NO_THREAD_SAFETY_ANALYSIS {
      while (!done()) {
        // An interrupted caller would drop what `done` takes.
        if (!Pause(deadline, topic)) return !interrupted_ && done();
      }
      return true;
    }

    // Has the callers that wait for it look again.
    void Changed(Topic::Kind kind = Topic::Kind::kProgress) TF_LOCKED {
      loop_.waiters_.Wake({kind});
    }
    base::Time now() const TF_LOCKED { return loop_.now_; }
    bool interrupted() const { return interrupted_; }

   private:
    class Sleeper;

    bool CheckInterrupt() TF_LOCKED;
    bool Pause(base::Time deadline, const Topic& topic) TF_LOCKED;
    bool Spin(Sleeper& sleeper, base::Time deadline) TF_LOCKED;
    void Poll(Sleeper& sleeper, base::Time deadline) TF_LOCKED;
    void Sleep(Sleeper& sleeper, base::Time deadline) TF_LOCKED;

    EventLoop& loop_;
    std::unique_lock<std::mutex> lock_;
    bool interrupted_ = false;
    bool may_poll_ = true;  // Not while the messages that come are for others.
    base::Time spin_until_ = base::Time::min();
  };

  void Start(Driver& driver, Duration spin);
  // Ends the progress thread. After this, a Lock still locks and waits, but drives nothing.
  void Stop();

  io::Poller& poller() { return poller_; }
  Waiters& waiters() { return waiters_; }  // They need the lock.
  // Whether the progress thread answers within two seconds.
  bool IsAlive();

 private:
  void Run() TF_NO_THREAD_SAFETY_ANALYSIS;
  void ReadClock() TF_LOCKED;
  void RunPending(bool before_wait = false) TF_LOCKED;
  void SetTimer(base::Time when) TF_LOCKED;

  std::mutex mutex_;  // What `endpoint_lock` stands for.
  io::Poller poller_;
  Waiters waiters_;
  Driver* driver_ TF_UNDER_LOCK = nullptr;
  base::Time now_ TF_UNDER_LOCK;
  base::Time timer_ TF_UNDER_LOCK = base::kNever;
  bool caller_is_polling_ TF_UNDER_LOCK = false;
  Duration spin_ TF_UNDER_LOCK{0};
  bool caller_is_spinning_ TF_UNDER_LOCK = false;
  std::atomic<std::uint64_t> iterations_{0};  // Of the progress thread.
  std::thread thread_;
};

}  // namespace tensorferry::internal
