#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/status.h>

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

class Call;

// The calls that are open. Thread-safe.
class CallList {
 public:
  // A call with many tasks in a row goes on in `overflow`, so that it keeps no thread from others.
  explicit CallList(ThreadPool& overflow) : overflow_(overflow) {}

  // Has each call check its time limits. Returns how many have a client that has stopped reading.
  std::size_t Tick();
  bool empty() const;
  // The call stays until its server is done with it.
  void Add(std::shared_ptr<Call> call);

 private:
  friend class Call;
  ThreadPool& overflow_;
  mutable base::Mutex mutex_;
  std::set<std::shared_ptr<Call>> calls_ TF_GUARDED_BY(mutex_);
};

// A client's call, by gRPC or HTTP, as unparsed messages. It has no thread. All that concerns it
// runs as tasks, one at a time, on whichever thread posts one. So only Post and the constant facts
// may be used from outside such a task, and no task may wait.
class Call : public std::enable_shared_from_this<Call> {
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

  virtual ~Call() = default;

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

 protected:
  Call(CallList& list, Duration stall_timeout, Headers headers, base::Time client_deadline);

  // What a server does for the call. These run in tasks, and none follows SendStatus.
  virtual void BeginRead(grpc::ByteBuffer& into) = 0;
  virtual void BeginWrite(grpc::ByteBuffer& message, bool may_wait_for_more) = 0;
  virtual void SendStatus(const grpc::Status& status) = 0;
  // Ends a write that waits for the client.
  virtual void CutOff() = 0;
  virtual bool has_client_gone() const = 0;
  virtual std::string client() const = 0;

  // What it reports, from any thread. NoteDone comes last, after SendStatus.
  void NoteRead(bool ok);
  void NoteWritten(bool ok);
  void NoteClientGone();
  void NoteDone();

 private:
  friend class CallList;

  struct Queued {
    grpc::ByteBuffer message;
    std::function<void()> then;  // Instead of a message.
  };

  void RunTasks();
  void Flush();
  void Tick();
  std::vector<std::shared_ptr<Member>> Members() const;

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
