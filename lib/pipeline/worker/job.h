#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "pipeline/outputs.h"
#include "pipeline/span.h"
#include "pipeline/worker/inputs.h"
#include "pipeline/worker/request_state.h"

namespace tensorferry::pipeline {

// One request at one worker.
class Job final : public RequestState, public std::enable_shared_from_this<Job> {
 public:
  // From the first Data of one of its edges. Throws Failure if that has no route to this stage.
  Job(std::shared_ptr<Service> service, std::string stage, const std::string& request,
      const pb::Data& data);

  const std::string& id() const { return outputs_.setup().request; }
  const pb::Route& route() const override { return outputs_.setup().route; }
  const pb::Party& gateway() const { return route().gateway(); }
  base::Time deadline() const override { return outputs_.setup().deadline; }
  const pb::Step& step() const { return step_; }
  Outputs& outputs() { return outputs_; }

  // In a traced request, the handler's own spans go under the stage's.
  const std::string& traceparent() const override { return traceparent_; }
  // Null unless it is traced.
  Span* span() const { return span_.get(); }
  // Sends the gateway its spans, once no call is left.
  void ReportSpans() const;

  void Receive(const pb::Data& data, const Message& message);
  void Grant(const pb::Credit& credit);
  // These tell the gateway.
  void Claim(std::uint32_t number);
  void GiveLeaveBack();
  void SayWaiting();
  // Ends the job and tells the gateway, unless the job has already ended.
  void Fail(const Failure& failure) override;
  // Ends the job because the request has ended with `code`.
  void Cancel(Code code = Code::kCancelled);

  // The next item. Returns nothing if none is queued, as is the case once the job has ended.
  std::optional<StageInputs::Item> Take();
  struct Backlog {
    std::size_t messages = 0;
    bool has_work = false;
    bool only_the_end = false;
  };
  Backlog backlog() const;
  // Unset until the job has ended.
  std::optional<Code> outcome() const;
  bool is_cancelled() const override { return outcome().value_or(Code::kOk) != Code::kOk; }
  void WaitUntilEnded(base::Time until) const override;
  // Replaces what is called once the job is cancelled or has failed. That may be at once, and is
  // under locks.
  void OnCancel(std::function<void()> callback);

  // The last time that a call began or emitted. It is the present while one is emitting.
  base::Time progress() const { return std::min(progress_.load(), base::Clock::now()); }
  void NoteProgress() { progress_ = base::Clock::now(); }

  bool is_blocked() const override { return outputs_.is_blocked(); }
  bool is_far_behind() const override;
  void Emit(TensorList tensors, const std::string& meta, const std::string& to,
            bool may_wait) override;
  Buffer Empty(std::vector<std::int64_t> shape, DType dtype) override;
  // Ends the outputs, without waiting. Call it after the handler has handled the request's end.
  void Finish();

  // Then Emit and Empty do not throw because it has ended, which would fail the rest of its batch.
  bool is_in_batches = false;

 private:
  bool End(Code code);
  void RequireOpen() const;
  // While the result lives, the call is waiting for us, and so is not stuck.
  std::unique_ptr<Job, void (*)(Job*)> CountAsProgress();
  void Tell(pb::Envelope envelope) const;
  void GiveCredit() TF_EXCLUDES(mutex_);

  const std::shared_ptr<Service> service_;
  const std::string stage_;
  const pb::Step step_;
  Outputs outputs_;
  const std::unique_ptr<Span> span_;
  const std::string traceparent_;
  std::atomic<base::Time> progress_{base::Clock::now()};
  // Held for the whole of a send, which numbers its message. It is taken before `mutex_`.
  base::Mutex send_mutex_;

  mutable base::Mutex mutex_;
  mutable std::condition_variable changed_;
  StageInputs inputs_ TF_GUARDED_BY(mutex_);
  std::optional<Code> outcome_ TF_GUARDED_BY(mutex_);
  std::function<void()> on_cancel_ TF_GUARDED_BY(mutex_);
};

// Logs a failure at this stage, and tells the gateway that it concerns `step`.
void ReportFailure(Service& service, const pb::Party& gateway, const std::string& request,
                   const std::string& stage, const std::string& described, const pb::Step& step,
                   const Failure& failure);

}  // namespace tensorferry::pipeline
