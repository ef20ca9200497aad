#pragma once

#include <grpcpp/completion_queue.h>
#include <grpcpp/generic/async_generic_service.h>

#include <condition_variable>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "base/clock.h"
#include "base/mutex.h"
#include "gateway/raw_message.h"
#include "pipeline/status.h"

namespace tensorferry::gateway {

grpc::Status ToStatus(const pipeline::Failure& failure);
// Empty if the client sent none.
std::string HeaderOf(const grpc::ServerContext& context, std::string_view name);

// gRPC's reads and writes wait for as long as a client likes. This cancels those that are overdue.
class Watchdog {
 public:
  class Watch {
   public:
    // `overdue` runs on the thread that sweeps.
    Watch(Watchdog& watchdog, grpc::ServerContext& context, std::function<bool()> overdue);
    ~Watch();
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;

   private:
    friend class Watchdog;
    Watchdog& watchdog_;
    grpc::ServerContext& context_;
  };

  void Sweep();

 private:
  base::Mutex mutex_;
  std::map<Watch*, std::function<bool()>> watches_ TF_GUARDED_BY(mutex_);
};

// A gRPC call that carries tensors, as a blocking stream of unparsed messages. gRPC offers unparsed
// messages only in its asynchronous API, so each call has a completion queue that the waiting
// threads poll themselves. One thread may read while any number write.
class Call {
 public:
  // Asks gRPC for the next call of a method, as a generated Request... function does.
  using Requester =
      std::function<void(grpc::GenericServerContext*, grpc::GenericServerAsyncReaderWriter*,
                         grpc::CompletionQueue*, grpc::ServerCompletionQueue*, void*)>;

  explicit Call(Watchdog& watchdog) : watchdog_(watchdog) {}

  // Waits for a client's call. Only one thread at a time may use `arrivals`. Returns false if the
  // server has shut down. Otherwise Finish must follow.
  bool Accept(const Requester& request, grpc::ServerCompletionQueue& arrivals);
  // Sends the status. Every read and write must have returned.
  void Finish(const grpc::Status& status);

  const grpc::GenericServerContext& context() const { return context_; }
  // The client's deadline, or `most` from now if that is sooner.
  base::Time Deadline(Duration most) const;
  bool IsCancelled();

  // False once the client has closed its side, or gone.
  bool Read(grpc::ByteBuffer& buffer, std::function<bool()> overdue);
  // Throws Failure if the client has gone.
  void Write(const RawResponse& raw, base::Time deadline);

 private:
  // Unset until an operation completes. Its address is the operation's tag in the queue.
  using Result = std::optional<bool>;

  bool AwaitResult(const Result& result) TF_EXCLUDES(mutex_);

  Watchdog& watchdog_;
  grpc::CompletionQueue queue_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  base::Mutex write_mutex_;  // gRPC allows one write at a time.

  base::Mutex mutex_;  // Also guards the Result of every operation that is under way.
  std::condition_variable polled_;
  bool polling_ TF_GUARDED_BY(mutex_) = false;
  Result ended_;  // The operation that completes when the call finishes or is cancelled.
};

}  // namespace tensorferry::gateway
