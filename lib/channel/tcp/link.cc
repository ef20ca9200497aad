#include "channel/tcp/link.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/thread.h"
#include "tensorferry/error.h"

namespace tensorferry::channel::tcp {

Link::~Link() {
  Close();
  for (std::thread& thread : threads_) thread.join();
}

Link::Status Link::status() const {
  const base::MutexLock lock(mutex_);
  return {opened_ == options_.streams, closed_ && running_ == 0, failure_};
}

void Link::Add(io::Fd socket, bool dialled) try {
  const base::MutexLock lock(mutex_);
  if (closed_ || missing_streams() == 0) return;
  Stream& stream = streams_.emplace_back(std::move(socket), dialled);
  threads_.push_back(base::StartThread("tf-tcp", [this, &stream] { Run(stream); }));
  ++running_;
} catch (const Exhausted& error) {
  Close(error.what());
}

void Link::Close(std::string failure) {
  {
    const base::MutexLock lock(mutex_);
    if (std::exchange(closed_, true)) return;
    failure_ = std::move(failure);
    for (Stream& stream : streams_) stream.Shutdown();
    options_.on_close();
  }
  options_.on_change();
}

bool Link::IsAnotherReceiving(const Stream& stream) const {
  const base::MutexLock lock(mutex_);
  // A little less than the timeout, so that two that fell silent together fail together.
  return std::ranges::any_of(streams_, [&](const Stream& other) {
    return &other != &stream && other.HasReceivedWithin(options_.timeout / 8 * 7);
  });
}

void Link::Run(Stream& stream) {
  try {
    stream.Handshake(options_.secrets, options_.tls, options_.timeout);
    {
      const base::MutexLock lock(mutex_);
      ++opened_;
    }
    options_.on_change();
    // On a congested path, one connection can starve another. To end the link for that would throw
    // away what the kernel holds of both.
    stream.WaitWhile([&] { return IsAnotherReceiving(stream); });
    options_.work(stream);
  } catch (const std::exception& error) {
    Close(error.what());
  }
  {
    const base::MutexLock lock(mutex_);
    --running_;
  }
  options_.on_change();
}

}  // namespace tensorferry::channel::tcp
