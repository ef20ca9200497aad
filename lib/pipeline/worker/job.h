#pragma once

#include <any>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "pipeline/edge.h"

namespace tensorferry::pipeline {

// One request at one worker. Thread-safe, apart from `state`.
class Job : public std::enable_shared_from_this<Job> {
 public:
  // One call of the handler. An item without a message stands for the request's end.
  struct Item {
    std::optional<Message> message;
    base::Time arrived;
  };

  // Starts a job from the request's first Data. Throws Failure if that has no route to this stage.
  static std::shared_ptr<Job> Start(std::shared_ptr<Service> service, std::string stage,
                                    const std::string& request, const pb::Data& data);

  const std::string& id() const { return setup_.request; }
  const pb::Route& route() const { return setup_.route; }
  const pb::Party& gateway() const { return setup_.gateway; }
  base::Time deadline() const { return setup_.deadline; }

  void Receive(const pb::Data& data, const Message& message);
  void Grant(std::uint64_t bytes);
  // Ends the job and tells the gateway, unless the job has already ended.
  void Fail(const Failure& failure);
  // Ends the job because the gateway has cancelled the request.
  void Cancel();

  // The next item. Returns nothing if none is queued, as is the case once the job has ended.
  std::optional<Item> Take();
  struct Backlog {
    std::size_t items = 0;
    bool only_the_end = false;
  };
  Backlog backlog() const;
  // Unset until the job has ended.
  std::optional<Code> outcome() const;
  bool WaitUntilEnded(base::Time until) const;

  // The handler calls these through its Request.
  void Emit(TensorList tensors, const std::string& meta);
  Buffer Empty(std::vector<std::int64_t> shape, DType dtype);
  // Ends the output. Call it after the handler has handled the request's end.
  void Finish();
  std::any state;

 private:
  Job(std::shared_ptr<Service> service, std::string stage, EdgeSender::Setup setup)
      : service_(std::move(service)),
        stage_(std::move(stage)),
        output_(*service_, std::move(setup)),
        setup_(output_.setup()) {}

  bool End(Code code);
  void RequireOpen() const;
  void Forward(const std::function<void()>& send) TF_REQUIRES(send_mutex_);

  const std::shared_ptr<Service> service_;
  const std::string stage_;
  // Held for the whole of a send, which numbers its message and may choose the next replica. It is
  // taken before `mutex_`.
  base::Mutex send_mutex_;
  EdgeSender output_ TF_GUARDED_BY(send_mutex_);
  const EdgeSender::Setup& setup_;  // It never changes, so reading it needs no lock.

  mutable base::Mutex mutex_;
  mutable std::condition_variable changed_;
  EdgeReceiver input_ TF_GUARDED_BY(mutex_);
  std::deque<Item> queue_ TF_GUARDED_BY(mutex_);
  std::int64_t unacknowledged_ TF_GUARDED_BY(mutex_) =
      0;  // Credit can arrive before its send has returned.
  std::optional<Code> outcome_ TF_GUARDED_BY(mutex_);
  std::atomic<bool> end_received_{false};
};

// Logs a failure at this stage, and tells the gateway.
void ReportFailure(Service& service, const pb::Party& gateway, const std::string& request,
                   const std::string& stage, const std::string& described, const Failure& failure);

}  // namespace tensorferry::pipeline
