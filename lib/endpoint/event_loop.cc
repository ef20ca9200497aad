#include "endpoint/event_loop.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/thread.h"

namespace tensorferry::internal {
namespace {

using Role = io::Poller::Role;

// Past this, the progress thread takes over, so that a flood cannot keep a caller.
constexpr int kRoundsPerSection = 4;

// A waiter looks again this often, which keeps up its interest in an address being dialled.
constexpr Duration kLongestPause = std::chrono::seconds(1);

}  // namespace

void EventLoop::Start(Driver& driver, Duration spin) {
  const std::lock_guard lock(mutex_);
  spin_ = spin;
  driver_ = &driver;
  thread_ = base::StartThread("tf-progress", [this] { Run(); });
}

void EventLoop::Stop() {
  {
    Section section(*this);
    driver_ = nullptr;
    section.Changed();
  }
  poller_.Wake(Role::kProgress);
  if (thread_.joinable()) thread_.join();
}

void EventLoop::Run() {
  io::Poller::Events events;
  while (true) {
    {
      const Section section(*this);
      if (driver_ == nullptr) return;
      if (timer_ <= now_) timer_ = base::kNever;
      poller_.MarkReady(events);
    }
    ++turns_;
    events = poller_.Wait(Role::kProgress, base::kNever);
  }
}

bool EventLoop::IsAlive() {
  const std::uint64_t before = turns_;
  const base::Time deadline = base::Clock::now() + std::chrono::seconds(2);
  poller_.Wake(Role::kProgress);
  while (turns_ == before && base::Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return turns_ != before;
}

void EventLoop::ReadClock() {
  now_ = base::Clock::now();
  if (driver_ != nullptr) driver_->SetTime(now_);
}

// Returns whether anything changed.
bool EventLoop::Settle() {
  for (int round = 1; driver_ != nullptr; ++round) {
    Step step;
    try {
      poller_.Dispatch();
      step = driver_->Advance();
    } catch (const std::exception& error) {
      // Out of memory or descriptors. Every socket is looked at again.
      static base::RateLimit limit(std::chrono::seconds(1));
      if (limit.Allow()) base::Log(LogLevel::kError, "cannot handle an event: {}", error.what());
      poller_.MarkReady({.overflowed = true});
      step = {.changed = true, .next = now_ + std::chrono::milliseconds(50)};
      round = 0;
    }
    changed_ = changed_ || step.changed;
    if (step.next < timer_) poller_.SetTimer(timer_ = step.next);
    if (round == 0 || (!step.more && !poller_.has_ready())) break;
    if (round == kRoundsPerSection) {
      poller_.Wake(Role::kProgress);
      break;
    }
  }
  if (!std::exchange(changed_, false)) return false;
  for (const auto& watcher : std::exchange(watchers_, {})) watcher();
  if (sleepers_ > 0) changes_.notify_all();
  if (caller_is_spinning_) spinner_must_look_.store(true, std::memory_order_relaxed);
  if (caller_is_polling_) poller_.Wake(Role::kCaller);
  return true;
}

EventLoop::Section::Section(EventLoop& reactor) : reactor_(reactor), lock_(reactor.mutex_) {
  reactor.ReadClock();
}

EventLoop::Section::~Section() { reactor_.Settle(); }

// False if the thread has been interrupted.
bool EventLoop::Section::Ask() {
  if (reactor_.now_ < base::Interrupt::Due(reactor_.now_)) return true;
  lock_.unlock();
  interrupted_ = base::Interrupt::Raised();
  lock_.lock();
  reactor_.ReadClock();
  return !interrupted_;
}

// Watches the rings, without the lock, for `spin` in all. False if it is time to sleep instead.
bool EventLoop::Section::Spin(base::Time deadline) {
  EventLoop& reactor = reactor_;
  if (reactor.spin_ == Duration::zero() || reactor.driver_ == nullptr ||
      reactor.caller_is_spinning_ || spin_until_ == base::kNever)
    return false;
  if (spin_until_ == base::Time::min()) spin_until_ = reactor.now_ + reactor.spin_;
  const Driver::Rings rings = reactor.driver_->Attend(reactor.now_ < spin_until_);
  if (!rings) {
    spin_until_ = base::kNever;
    return true;  // The next Settle asks for bells.
  }
  for (const std::shared_ptr<transport::Ring>& ring : *rings) ring->WaitForInput(false);
  deadline = std::min(deadline, spin_until_);
  reactor.caller_is_spinning_ = true;
  reactor.spinner_must_look_.store(false, std::memory_order_relaxed);
  lock_.unlock();
  const auto has_input = [](const std::shared_ptr<transport::Ring>& ring) {
    return ring->HasInput();
  };
  for (unsigned turn = 1; !reactor.spinner_must_look_.load(std::memory_order_relaxed) &&
                          std::ranges::none_of(*rings, has_input);
       ++turn) {
    if (turn % 64 == 0 && base::Clock::now() >= deadline) break;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  lock_.lock();
  reactor.caller_is_spinning_ = false;
  reactor.ReadClock();
  reactor.Settle();
  return true;
}

// False once the deadline has passed, or the thread has been interrupted.
bool EventLoop::Section::Pause(base::Time deadline) {
  EventLoop& reactor = reactor_;
  const bool changed = reactor.Settle();
  const base::Time ask_at = base::Interrupt::Due(reactor.now_);
  if (reactor.now_ >= ask_at) return Ask() && reactor.now_ < deadline;
  if (changed) {
    reactor.ReadClock();
    return reactor.now_ < deadline;
  }
  if (reactor.now_ >= deadline) return false;
  const base::Time until = std::min({deadline, ask_at, reactor.now_ + kLongestPause});
  if (Spin(until)) return Ask();
  if (reactor.caller_is_polling_ || reactor.driver_ == nullptr) {
    ++reactor.sleepers_;
    reactor.changes_.wait_until(lock_, until);
    --reactor.sleepers_;
    reactor.ReadClock();
    base::Interrupt::SuspectSignal();  // This kind of wait hides one.
    return Ask();
  }
  reactor.caller_is_polling_ = true;
  lock_.unlock();
  const io::Poller::Events events = reactor.poller_.Wait(Role::kCaller, until);
  lock_.lock();
  reactor.caller_is_polling_ = false;
  reactor.ReadClock();
  if (reactor.driver_ != nullptr) reactor.poller_.MarkReady(events);
  reactor.Settle();
  if (events.signalled) base::Interrupt::SuspectSignal();
  return Ask();
}

}  // namespace tensorferry::internal
