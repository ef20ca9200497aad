#pragma once

#include <functional>
#include <set>

#include "base/mutex.h"
#include "channel/channel.h"
#include "io/poller.h"

namespace tensorferry::channel {

// Lets a channel's own threads have it look at a peer, under the endpoint's lock.
class Waker {
 public:
  using OnWoken = std::function<void(const std::set<PeerId>& peers)>;

  // Throws Exhausted.
  Waker(io::Poller& poller, OnWoken on_woken);

  // For any thread.
  void Wake(PeerId peer);

 private:
  void OnEvent();

  const OnWoken on_woken_;
  base::Mutex mutex_;
  std::set<PeerId> woken_ TF_GUARDED_BY(mutex_);
  const io::Fd event_;
  io::Poller::Watch watch_;
};

}  // namespace tensorferry::channel
