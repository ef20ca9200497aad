#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "io/poller.h"
#include "transport/ring/ring.h"

namespace tensorferry::internal {

// An endpoint's one lock, and its progress thread. Whoever holds the lock drives the sockets and
// the protocol: the progress thread when nobody else is there, else a caller that sends or waits.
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
    // Whether a caller is about to watch the rings. If so, returns them, or null if there is none.
    using Rings = std::shared_ptr<const std::vector<std::shared_ptr<transport::Ring>>>;
    virtual Rings Attend(bool attends) = 0;
  };

  // Holds the lock. What a section leaves to be done is done before the lock is let go.
  class Section {
   public:
    explicit Section(EventLoop& reactor);
    ~Section();
    Section(const Section&) = delete;
    Section& operator=(const Section&) = delete;

    // Waits, without the lock, until `done` holds. False at the deadline. `done` may throw.
    template <typename Done>
    bool WaitUntil(base::Time deadline, Done&& done) {
      while (!done()) {
        // An interrupted caller would drop what `done` takes.
        if (!Pause(deadline)) return !interrupted_ && done();
      }
      return true;
    }

    // Has the waiting callers look again.
    void Changed() { reactor_.changed_ = true; }
    // Calls `watcher` once, under the lock, when they next do.
    void OnChange(std::function<void()> watcher) {
      reactor_.watchers_.push_back(std::move(watcher));
    }
    base::Time now() const { return reactor_.now_; }
    bool interrupted() const { return interrupted_; }

   private:
    friend class EventLoop;
    bool Ask();
    bool Pause(base::Time deadline);
    bool Spin(base::Time deadline);

    EventLoop& reactor_;
    std::unique_lock<std::mutex> lock_;
    bool interrupted_ = false;
    base::Time spin_until_ = base::Time::min();
  };

  void Start(Driver& driver, Duration spin);
  // Ends the progress thread. After this, sections still lock and wait, but drive nothing.
  void Stop();

  io::Poller& poller() { return poller_; }
  // Whether the progress thread answers within two seconds.
  bool IsAlive();

 private:
  void Run();
  void ReadClock();
  bool Settle();

  std::mutex mutex_;
  std::condition_variable changes_;
  std::vector<std::function<void()>> watchers_;
  io::Poller poller_;
  Driver* driver_ = nullptr;
  base::Time now_;
  base::Time timer_ = base::kNever;
  bool changed_ = false;
  bool caller_is_polling_ = false;
  Duration spin_{0};
  bool caller_is_spinning_ = false;
  std::atomic<bool> spinner_must_look_{false};
  int sleepers_ = 0;
  std::atomic<std::uint64_t> turns_{0};
  std::thread thread_;
};

}  // namespace tensorferry::internal
