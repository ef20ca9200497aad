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
#include "tensorferry/stage.h"

namespace tensorferry::pipeline {

// One request at one worker. Thread-safe, apart from `state` and `continuation`.
class Job : public std::enable_shared_from_this<Job> {
 public:
  // One call of the handler. An item without a message stands for the request's end.
  struct Item {
    std::optional<Message> message;
    base::Time arrived;
  };

  // From the request's first Data. Throws Failure if that has no route to this stage.
  Job(std::shared_ptr<Service> service, std::string stage, const std::string& request,
      const pb::Data& data);

  static Job& Of(const Request& request) { return *request.job_; }

  const std::string& id() const { return output_.setup().request; }
  const pb::Route& route() const { return output_.setup().route; }
  const pb::Party& gateway() const { return route().gateway(); }
  base::Time deadline() const { return output_.setup().deadline; }
  const pb::Step& step() const { return step_; }
  EdgeSender& output() { return output_; }

  void Receive(const pb::Data& data, const Message& message);
  void Grant(std::uint64_t bytes);
  // Sends the gateway this job's step, in the envelope's field that `field` gives.
  void Tell(pb::Step* (pb::Envelope::*field)());
  void Claim(std::uint32_t number);
  // Tells the gateway that the output needs a receiver.
  void AskForReceiver();
  // Ends the job and tells the gateway, unless the job has already ended.
  void Fail(const Failure& failure);
  // Ends the job because the request has ended with `code`.
  void Cancel(Code code = Code::kCancelled);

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

  // The last time that a call began or emitted. It is the present while one is emitting.
  base::Time progress() const { return std::min(progress_.load(), base::Clock::now()); }
  void NoteProgress() { progress_ = base::Clock::now(); }

  // The handler calls these through its Request.
  void Emit(TensorList tensors, const std::string& meta);
  Buffer Empty(std::vector<std::int64_t> shape, DType dtype);
  // Ends the output, without waiting. Call it after the handler has handled the request's end.
  void Finish();

  // The jobs of a sequence share it.
  std::shared_ptr<std::any> state = std::make_shared<std::any>();
  // The rest of a call that has given its thread back.
  std::any continuation;

 private:
  bool End(Code code);
  void RequireOpen() const;
  void AnnounceOutput() TF_REQUIRES(send_mutex_);

  const std::shared_ptr<Service> service_;
  const std::string stage_;
  const pb::Step step_;
  EdgeSender output_;
  std::atomic<base::Time> progress_{base::Clock::now()};

  // Held for the whole of a send, which numbers its message. It is taken before `mutex_`.
  base::Mutex send_mutex_;
  bool is_announced_ TF_GUARDED_BY(send_mutex_) = false;

  mutable base::Mutex mutex_;
  mutable std::condition_variable changed_;
  EdgeReceiver input_ TF_GUARDED_BY(mutex_){kStageWindow};
  std::deque<Item> queue_ TF_GUARDED_BY(mutex_);
  bool has_started_ TF_GUARDED_BY(mutex_) = false;
  std::optional<Code> outcome_ TF_GUARDED_BY(mutex_);
  std::atomic<bool> end_received_{false};
};

// Logs a failure at this stage, and tells the gateway that it concerns `step`.
void ReportFailure(Service& service, const pb::Party& gateway, const std::string& request,
                   const std::string& stage, const std::string& described, const pb::Step& step,
                   const Failure& failure);

}  // namespace tensorferry::pipeline
