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
constexpr int kRoundsPerLock = 4;

// A waiter looks again this often, which keeps up its interest in an address being dialled.
constexpr Duration kLongestPause = std::chrono::seconds(1);

}  // namespace

void EventLoop::Start(Driver& driver, Duration spin) {
  const Lock lock(*this);
  spin_ = spin;
  driver_ = &driver;
  ReadClock();
  thread_ = base::StartThread("tf-progress", [this] { Run(); });
}

void EventLoop::Stop() {
  {
    Lock lock(*this);
    driver_ = nullptr;
    lock.Changed();
  }
  poller_.Wake(Role::kProgress);
  if (thread_.joinable()) thread_.join();
}

void EventLoop::Run() {
  io::Poller::Events events;
  while (true) {
    {
      const Lock lock(*this);
      if (driver_ == nullptr) return;
      if (timer_ <= now_) timer_ = base::kNever;
      poller_.MarkReady(events);
    }
    ++iterations_;
    events = poller_.Wait(Role::kProgress, base::kNever);
  }
}

bool EventLoop::IsAlive() {
  const std::uint64_t before = iterations_;
  const base::Time deadline = base::Clock::now() + std::chrono::seconds(2);
  poller_.Wake(Role::kProgress);
  while (iterations_ == before && base::Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return iterations_ != before;
}

void EventLoop::ReadClock() {
  now_ = base::Clock::now();
  if (driver_ != nullptr) driver_->SetTime(now_);
}

// Returns whether anything changed.
bool EventLoop::RunPending() {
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
    if (round == kRoundsPerLock) {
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

EventLoop::Lock::Lock(EventLoop& loop) : loop_(loop), lock_(loop.mutex_) { loop.ReadClock(); }

EventLoop::Lock::~Lock() { loop_.RunPending(); }

// False if the thread has been interrupted.
bool EventLoop::Lock::CheckInterrupt() {
  if (loop_.now_ < base::Interrupt::Due(loop_.now_)) return true;
  lock_.unlock();
  interrupted_ = base::Interrupt::Raised();
  lock_.lock();
  loop_.ReadClock();
  return !interrupted_;
}

// Watches the rings, without the lock, for `spin` in all. False if it is time to sleep instead.
bool EventLoop::Lock::Spin(base::Time deadline) {
  EventLoop& loop = loop_;
  if (loop.spin_ == Duration::zero() || loop.driver_ == nullptr || loop.caller_is_spinning_ ||
      spin_until_ == base::kNever)
    return false;
  if (spin_until_ == base::Time::min()) spin_until_ = loop.now_ + loop.spin_;
  const auto rings = loop.now_ < spin_until_ ? loop.driver_->BeginSpin(loop.spin_) : nullptr;
  if (!rings) {
    loop.driver_->EndSpin();
    spin_until_ = base::kNever;
    return true;  // The next RunPending asks peers to wake us.
  }
  for (const std::shared_ptr<transport::Ring>& ring : *rings) ring->WaitForInput(false);
  deadline = std::min(deadline, spin_until_);
  loop.caller_is_spinning_ = true;
  loop.spinner_must_look_.store(false, std::memory_order_relaxed);
  lock_.unlock();
  const auto has_input = [](const std::shared_ptr<transport::Ring>& ring) {
    return ring->HasInput();
  };
  for (unsigned looks = 1; !loop.spinner_must_look_.load(std::memory_order_relaxed) &&
                           std::ranges::none_of(*rings, has_input);
       ++looks) {
    if (looks % 64 == 0 && base::Clock::now() >= deadline) break;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  lock_.lock();
  loop.caller_is_spinning_ = false;
  loop.ReadClock();
  loop.RunPending();
  return true;
}

// False once the deadline has passed, or the thread has been interrupted.
bool EventLoop::Lock::Pause(base::Time deadline) {
  EventLoop& loop = loop_;
  const bool changed = loop.RunPending();
  const base::Time ask_at = base::Interrupt::Due(loop.now_);
  if (loop.now_ >= ask_at) return CheckInterrupt() && loop.now_ < deadline;
  if (changed) {
    loop.ReadClock();
    return loop.now_ < deadline;
  }
  if (loop.now_ >= deadline) return false;
  const base::Time until = std::min({deadline, ask_at, loop.now_ + kLongestPause});
  if (Spin(until)) return CheckInterrupt();
  if (loop.caller_is_polling_ || loop.driver_ == nullptr) {
    ++loop.sleepers_;
    loop.changes_.wait_until(lock_, until);
    --loop.sleepers_;
    loop.ReadClock();
    base::Interrupt::SuspectSignal();  // This kind of wait hides one.
    return CheckInterrupt();
  }
  loop.caller_is_polling_ = true;
  lock_.unlock();
  const io::Poller::Events events = loop.poller_.Wait(Role::kCaller, until);
  lock_.lock();
  loop.caller_is_polling_ = false;
  loop.ReadClock();
  if (loop.driver_ != nullptr) loop.poller_.MarkReady(events);
  loop.RunPending();
  if (events.signalled) base::Interrupt::SuspectSignal();
  return CheckInterrupt();
}

}  // namespace tensorferry::internal
