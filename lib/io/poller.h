#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <unordered_map>

#include "base/clock.h"
#include "io/fd.h"

namespace tensorferry::io {

// Readiness of an endpoint's descriptors, for two threads: the progress thread, and one caller
// that is waiting anyway. The kernel wakes the caller if there is one, and otherwise the progress
// thread, so a message for a waiting caller need not pass from one thread to the other.
//
// Wait, Wake and Watch::WantWrite are for any thread. The rest needs the endpoint's lock.
class Poller {
 public:
  enum class Role : std::uint8_t { kCaller, kProgress };

  // Edge-triggered: the handler must read until there is no more, or call MarkReady.
  class Watch {
   public:
    // With `for_callers`, a waiting caller may handle it, and WantWrite cannot be used.
    Watch(Poller& poller, int fd, bool for_callers, std::function<void()> handler);
    ~Watch();
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;

    // Makes the next Dispatch run the handler.
    void MarkReady();
    void WantWrite(bool wanted) const;

   private:
    friend class Poller;

    Poller& poller_;
    int fd_;
    std::uint64_t token_;
    std::function<void()> handler_;
    bool ready_ = false;
  };

  struct Events {
    std::array<std::uint64_t, 64> tokens;
    std::size_t count = 0;
    bool overflowed = false;
    bool signalled = false;
  };

  Poller();

  // Returns at the deadline, on an event, on Wake, or (for the progress thread) at the timer.
  Events Wait(Role role, base::Time deadline) const;
  void Wake(Role role) const;
  void SetTimer(base::Time when) const;

  // Makes `fd` a duplicate of `replacement`, and moves its watch over. The watch must not be one
  // for callers. Throws Exhausted.
  void Replace(int fd, const io::Fd& replacement);

  void MarkReady(const Events& events);
  bool has_ready() const { return !ready_.empty(); }
  // Runs each ready handler once.
  void Dispatch();

 private:
  struct Waiter {
    io::Fd epoll;
    io::Fd wake;
  };

  const Waiter& waiter(Role role) const { return waiters_[static_cast<std::size_t>(role)]; }

  std::array<Waiter, 2> waiters_;
  io::Fd timer_;
  std::uint64_t last_token_ = 0;
  std::unordered_map<std::uint64_t, Watch*> watches_;
  std::deque<std::uint64_t> ready_;
};

// Throws Exhausted with errno, saying what could not be done, unless `succeeded`.
void RequireResource(bool succeeded, const char* what);

}  // namespace tensorferry::io
