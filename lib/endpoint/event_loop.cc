#include "endpoint/event_loop.h"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <optional>
#include <utility>

#include "base/hot_path.h"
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

// Moving the timer costs less than having it wake the progress thread for nothing.
constexpr Duration kTimerIsNear = std::chrono::microseconds(60);

}  // namespace

// A thread in one Pause.
class EventLoop::Lock::Sleeper final : public Waiter {
 public:
  Sleeper(EventLoop& loop, const Topic& topic) : loop_(loop) { loop_.waiters_.Add(*this, topic); }
  ~Sleeper() override { loop_.waiters_.Remove(*this); }

  std::atomic<bool> woken{false};  // A thread that spins watches this.
  bool is_polling = false;
  std::optional<std::condition_variable> signal;

 private:
  void OnWake() noexcept override {
    woken.store(true, std::memory_order_relaxed);
    if (is_polling) loop_.poller_.Wake(Role::kCaller);
    if (signal) signal->notify_one();
  }

  EventLoop& loop_;
};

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
    lock.Changed(Topic::Kind::kEverything);
  }
  poller_.Wake(Role::kProgress);
  if (thread_.joinable()) thread_.join();
}

void EventLoop::Run() {
  io::Poller::Events events;
  while (true) {
    {
      const std::lock_guard lock(mutex_);
      ReadClock();
      if (driver_ == nullptr) return;
      if (timer_ <= now_) timer_ = base::kNever;
      poller_.MarkReady(events);
      RunPending();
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

void EventLoop::SetTimer(base::Time when) {
  if (when < timer_ || (when != timer_ && timer_ > now_ && timer_ - now_ < kTimerIsNear))
    poller_.SetTimer(timer_ = when);
}

TF_RARE_PATH void EventLoop::RunPending(bool before_wait) {
  for (int round = 1; driver_ != nullptr; ++round) {
    try {
      if (before_wait) driver_->EndBursts();
      if (poller_.has_ready()) poller_.Dispatch();
      const Step step = driver_->Advance();
      SetTimer(step.next);
      if (!step.more && !poller_.has_ready()) return;
    } catch (const std::exception& error) {
      // Out of memory or descriptors. Every socket is looked at again.
      static base::RateLimit limit(std::chrono::seconds(1));
      if (limit.Allow()) base::Log(LogLevel::kError, "cannot handle an event: {}", error.what());
      poller_.MarkReady({.overflowed = true});
      waiters_.Wake({Topic::Kind::kEverything});
      return SetTimer(std::min(timer_, now_ + std::chrono::milliseconds(50)));
    }
    if (round == kRoundsPerLock) return poller_.Wake(Role::kProgress);
  }
}

EventLoop::Lock::Lock(EventLoop& loop) : loop_(loop), lock_(loop.mutex_) { loop.ReadClock(); }

EventLoop::Lock::~Lock() {
  if (loop_.driver_ == nullptr) return;
  const Step outlook = loop_.driver_->Outlook();
  outlook.more || loop_.poller_.has_ready() ? loop_.RunPending() : loop_.SetTimer(outlook.next);
}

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
bool EventLoop::Lock::Spin(Sleeper& sleeper, base::Time deadline) {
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
  lock_.unlock();
  const auto has_input = [](const std::shared_ptr<transport::Ring>& ring) {
    return ring->HasInput();
  };
  for (unsigned looks = 1;
       !sleeper.woken.load(std::memory_order_relaxed) && std::ranges::none_of(*rings, has_input);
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

// Waits on the sockets in place of the progress thread, which spares its own message a thread
// switch.
void EventLoop::Lock::Poll(Sleeper& sleeper, base::Time deadline) {
  EventLoop& loop = loop_;
  loop.caller_is_polling_ = sleeper.is_polling = true;
  lock_.unlock();
  const io::Poller::Events events = loop.poller_.Wait(Role::kCaller, deadline);
  lock_.lock();
  loop.caller_is_polling_ = sleeper.is_polling = false;
  loop.ReadClock();
  if (loop.driver_ != nullptr) loop.poller_.MarkReady(events);
  const std::uint64_t woken_before = loop.waiters_.woken();
  loop.RunPending();
  may_poll_ = sleeper.woken || loop.waiters_.woken() == woken_before;
  if (events.signalled) base::Interrupt::SuspectSignal();
}

void EventLoop::Lock::Sleep(Sleeper& sleeper, base::Time deadline) {
  sleeper.signal.emplace().wait_until(lock_, deadline);
  sleeper.signal.reset();
  may_poll_ = sleeper.woken;
  loop_.ReadClock();
  base::Interrupt::SuspectSignal();  // This kind of wait hides one.
}

// False once the deadline has passed, or the thread has been interrupted.
TF_RARE_PATH bool EventLoop::Lock::Pause(base::Time deadline, const Topic& topic) {
  EventLoop& loop = loop_;
  Sleeper sleeper(loop, topic);
  loop.RunPending(true);
  const base::Time ask_at = base::Interrupt::Due(loop.now_);
  if (loop.now_ >= ask_at) return CheckInterrupt() && loop.now_ < deadline;
  if (sleeper.woken) {
    loop.ReadClock();
    return loop.now_ < deadline;
  }
  if (loop.now_ >= deadline) return false;
  const base::Time until = std::min({deadline, ask_at, loop.now_ + kLongestPause});
  if (!Spin(sleeper, until)) {
    const bool polls = may_poll_ && !loop.caller_is_polling_ && loop.driver_ != nullptr;
    polls ? Poll(sleeper, until) : Sleep(sleeper, until);
  }
  return CheckInterrupt();
}

}  // namespace tensorferry::internal
