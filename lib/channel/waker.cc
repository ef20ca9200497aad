#include "channel/waker.h"

#include <sys/eventfd.h>

#include <utility>

namespace tensorferry::channel {
namespace {

io::Fd NewWakeEvent() {
  io::Fd event = io::Fd::Open([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  io::RequireResource(static_cast<bool>(event), "make an eventfd");
  return event;
}

}  // namespace

Waker::Waker(io::Poller& poller, OnWoken on_woken)
    : on_woken_(std::move(on_woken)),
      event_(NewWakeEvent()),
      watch_(poller, event_.get(), true, [this] { OnEvent(); }) {}

void Waker::Wake(PeerId peer) {
  {
    const base::MutexLock lock(mutex_);
    woken_.insert(peer);
  }
  ::eventfd_write(event_.get(), 1);
}

void Waker::OnEvent() {
  eventfd_t ignored = 0;
  ::eventfd_read(event_.get(), &ignored);
  base::MutexLock lock(mutex_);
  const std::set<PeerId> woken = std::exchange(woken_, {});
  lock.unlock();
  on_woken_(woken);
}

}  // namespace tensorferry::channel
