#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <string>
#include <thread>

#include "base/mutex.h"
#include "channel/tcp/stream.h"

namespace tensorferry::channel::tcp {

// The connections that carry one sender's payloads to one receiver, each with a thread of its own.
// They end together: when one fails, the receiver sets up a new link. The threads never take the
// endpoint's lock, and the methods need it.
class Link {
 public:
  struct Options {
    Secrets secrets;
    std::size_t streams = 1;
    bool tls = false;
    Duration timeout{0};
    std::function<void(Stream&)> work;  // Runs on each stream's thread, after the handshake.
    std::function<void()> on_close;     // Must make `work` return, if it waits for anything else.
    std::function<void()> on_change;    // Of `status`. Called from any thread.
  };
  struct Status {
    bool has_opened = false;  // Every stream has had its handshake.
    bool has_ended = false;   // It is closed, and no thread is at work any more.
    std::string failure;      // Empty if it was closed without one.
  };

  explicit Link(Options options) : options_(std::move(options)) {}
  // Closes it, and waits for its threads.
  ~Link();

  const Secrets& secrets() const { return options_.secrets; }
  std::size_t missing_streams() const { return options_.streams - streams_.size(); }
  Status status() const;

  void Add(io::Fd socket, bool dialled);
  // Only the first call counts. Any thread may make it.
  void Close(std::string failure = {});

 private:
  void Run(Stream& stream);
  bool IsAnotherReceiving(const Stream& stream) const;

  const Options options_;
  std::list<std::thread> threads_;
  mutable base::Mutex mutex_;
  std::list<Stream> streams_;  // It grows under both locks.
  std::size_t opened_ TF_GUARDED_BY(mutex_) = 0;
  std::size_t running_ TF_GUARDED_BY(mutex_) = 0;
  bool closed_ TF_GUARDED_BY(mutex_) = false;
  std::string failure_ TF_GUARDED_BY(mutex_);
};

}  // namespace tensorferry::channel::tcp
