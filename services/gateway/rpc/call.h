#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/mutex.h"
#include "gateway/rpc/raw_message.h"
#include "gateway/thread_pool.h"
#include "pipeline/status.h"

namespace tensorferry::gateway {

grpc::Status ToStatus(const pipeline::Failure& failure);
// Empty if the client sent none.
std::string HeaderOf(const grpc::ServerContextBase& context, std::string_view name);

class Call;

// The calls that are open. Thread-safe.
class CallList {
 public:
  // A call with many tasks in a row goes on in `overflow`, so that it keeps no thread from others.
  explicit CallList(ThreadPool& overflow) : overflow_(overflow) {}

  // Has each call check its time limits. Returns how many have a client that has stopped reading.
  std::size_t Tick();
  bool empty() const;

 private:
  friend class Call;
  ThreadPool& overflow_;
  mutable base::Mutex mutex_;
  std::set<std::shared_ptr<Call>> calls_ TF_GUARDED_BY(mutex_);
};

// A gRPC call that carries tensors, as unparsed messages. It has no thread. All that concerns it
// runs as tasks, one at a time, on whichever thread posts one. So only Post and the constant facts
// may be used from outside such a task, and no task may wait.
class Call final : public grpc::ServerGenericBidiReactor,
                   public std::enable_shared_from_this<Call> {
 public:
  // What serves the call, or one of its requests. The call keeps it alive until it leaves.
  class Member {
   public:
    virtual ~Member() = default;
    // A few times a second.
    virtual void OnTick(base::Time now) = 0;
    // The call has ended early. Nothing more is read or written.
    virtual void OnAbort(const pipeline::Failure& failure) = 0;
  };

  struct Headers {
    std::string authorization;
    std::string request_id;
    std::string traceparent;
  };

  // The call stays in `list` until gRPC is done with it.
  static std::shared_ptr<Call> Open(grpc::CallbackServerContext& context, CallList& list,
                                    Duration stall_timeout);
  Call(grpc::CallbackServerContext& context, CallList& list, Duration stall_timeout);

  const Headers& headers() const { return headers_; }
  base::Time client_deadline() const { return client_deadline_; }
  void Post(std::function<void()> task);

  void Join(std::shared_ptr<Member> member);
  void Leave(Member& member) { members_.erase(&member); }

  // One at a time. `then` gets null once the client has closed its side.
  void Read(std::function<void(grpc::ByteBuffer*)> then);
  // Queues a message. Writers keep the queue short by stopping while there is no room.
  void Write(const RawResponse& raw);
  bool has_room() const;
  // Since when a write has waited for the client, or base::kNever.
  base::Time writing_since() const { return writing_since_; }
  // Runs `then` once all that is queued now has been written. It is dropped if the call is aborted.
  void AfterWrites(std::function<void()> then);
  // Sends the status, after what is queued.
  void End(const grpc::Status& status);
  // Ends the call now. A client that is not reading sees only that it was cancelled.
  void Abort(const pipeline::Failure& failure);

 private:
  friend class CallList;

  struct Queued {
    grpc::ByteBuffer message;
    std::function<void()> then;  // Instead of a message.
  };

  void OnReadDone(bool ok) override;
  void OnWriteDone(bool ok) override;
  void OnCancel() override;
  void OnDone() override;

  void RunTasks();
  void Flush();
  void Tick();
  std::vector<std::shared_ptr<Member>> Members() const;

  grpc::CallbackServerContext& context_;  // It may be gone once `finished_`.
  CallList& list_;
  const Duration stall_timeout_;
  const Headers headers_;
  const base::Time client_deadline_;

  base::Mutex mutex_;
  std::deque<std::function<void()>> tasks_ TF_GUARDED_BY(mutex_);
  bool running_tasks_ TF_GUARDED_BY(mutex_) = false;

  std::map<Member*, std::shared_ptr<Member>> members_;
  grpc::ByteBuffer incoming_;
  std::function<void(grpc::ByteBuffer*)> on_read_;
  std::deque<Queued> queue_;
  std::uint64_t queued_bytes_ = 0;
  std::optional<grpc::ByteBuffer> outgoing_;
  std::uint64_t outgoing_bytes_ = 0;  // Of the latest write.
  std::atomic<base::Time> writing_since_{base::kNever};
  bool finished_ = false;
};

}  // namespace tensorferry::gateway
