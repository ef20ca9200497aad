#include "io/poller.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "io/standard_streams.h"
#include "tensorferry/error.h"

namespace tensorferry::io {
namespace {

// The token of the wake-up and timer descriptors. They are edge-triggered, so nobody reads them.
constexpr std::uint64_t kNoToken = 0;

bool Control(const io::Fd& epoll, int operation, int fd, std::uint32_t events,
             std::uint64_t token) {
  epoll_event event{.events = events | EPOLLIN | EPOLLET, .data = {.u64 = token}};
  return ::epoll_ctl(epoll.get(), operation, fd, &event) == 0;
}

}  // namespace

void RequireResource(bool succeeded, const char* what) {
  if (succeeded) return;
  const int error = errno;
  throw Exhausted(fmt::format("cannot {}: {}", what, base::FormatErrno(error)));
}

Poller::Poller() {
  io::ReserveStandardStreams();  // These are the first descriptors that an endpoint opens.
  for (Waiter& waiter : waiters_) {
    waiter.epoll = io::Fd::Open([] { return ::epoll_create1(EPOLL_CLOEXEC); });
    waiter.wake = io::Fd::Open([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
    RequireResource(waiter.epoll && waiter.wake &&
                        Control(waiter.epoll, EPOLL_CTL_ADD, waiter.wake.get(), 0, kNoToken),
                    "make an epoll set");
  }
  timer_ =
      io::Fd::Open([] { return ::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK); });
  RequireResource(
      timer_ && Control(waiter(Role::kProgress).epoll, EPOLL_CTL_ADD, timer_.get(), 0, kNoToken),
      "make a timer");
}

Poller::Events Poller::Wait(Role role, base::Time deadline) const {
  int timeout_ms = -1;
  if (deadline != base::kNever) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - base::Clock::now());
    timeout_ms = static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, 3'600'000));
  }
  Events events;
  std::array<epoll_event, std::tuple_size_v<decltype(events.tokens)>> raw;
  const int count = ::epoll_wait(waiter(role).epoll.get(), raw.data(), raw.size(), timeout_ms);
  events.signalled = count < 0;
  for (int i = 0; i < count; ++i) events.tokens[events.count++] = raw[i].data.u64;
  // More events may be pending. The kernel woke only this caller for them, and it may never wait
  // again.
  if (events.count == raw.size() && role == Role::kCaller) events.overflowed = true;
  return events;
}

void Poller::Wake(Role role) const { ::eventfd_write(waiter(role).wake.get(), 1); }

void Poller::SetTimer(base::Time when) const {
  itimerspec spec{};
  if (when != base::kNever) {
    const std::int64_t nanoseconds = std::max<std::int64_t>(when.time_since_epoch().count(), 1);
    spec.it_value = {.tv_sec = nanoseconds / std::nano::den,
                     .tv_nsec = nanoseconds % std::nano::den};
  }
  ::timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &spec, nullptr);
}

void Poller::Replace(int fd, const io::Fd& replacement) {
  RequireResource(::dup3(replacement.get(), fd, O_CLOEXEC) >= 0, "replace a socket");
  for (const auto& [token, watch] : watches_) {
    if (watch->fd_ != fd) continue;
    RequireResource(Control(waiter(Role::kProgress).epoll, EPOLL_CTL_ADD, fd, 0, token),
                    "watch a socket");
  }
}

void Poller::MarkReady(const Events& events) {
  if (events.overflowed) {
    for (const auto& [token, watch] : watches_) watch->MarkReady();
  }
  for (std::size_t i = 0; i < events.count; ++i) {
    const auto found = watches_.find(events.tokens[i]);
    if (found != watches_.end()) found->second->MarkReady();
  }
}

void Poller::Dispatch() {
  // Watches leave the queue one at a time, so if a handler throws, the others stay queued.
  for (std::size_t left = ready_.size(); left > 0; --left) {
    const auto found = watches_.find(ready_.front());
    ready_.pop_front();
    if (found == watches_.end()) continue;
    found->second->ready_ = false;
    const auto handler = found->second->handler_;  // A copy: it may destroy its own watch.
    handler();
  }
}

Poller::Watch::Watch(Poller& poller, int fd, bool for_callers, std::function<void()> handler)
    : poller_(poller), fd_(fd), token_(++poller.last_token_), handler_(std::move(handler)) {
  // Of the exclusive sets that watch a descriptor, the kernel wakes the first that has a waiter.
  const std::uint32_t exclusive = for_callers ? std::uint32_t{EPOLLEXCLUSIVE} : 0;
  const bool added =
      (!for_callers ||
       Control(poller.waiter(Role::kCaller).epoll, EPOLL_CTL_ADD, fd, exclusive, token_)) &&
      Control(poller.waiter(Role::kProgress).epoll, EPOLL_CTL_ADD, fd, exclusive, token_);
  RequireResource(added, "watch a socket");
  poller.watches_[token_] = this;
  MarkReady();
}

Poller::Watch::~Watch() {
  for (const Waiter& waiter : poller_.waiters_)
    ::epoll_ctl(waiter.epoll.get(), EPOLL_CTL_DEL, fd_, nullptr);
  poller_.watches_.erase(token_);
}

void Poller::Watch::MarkReady() {
  if (!std::exchange(ready_, true)) poller_.ready_.push_back(token_);
}

void Poller::Watch::WantWrite(bool wanted) const {
  Control(poller_.waiter(Role::kProgress).epoll, EPOLL_CTL_MOD, fd_,
          wanted ? std::uint32_t{EPOLLOUT} : 0, token_);
}

}  // namespace tensorferry::io
