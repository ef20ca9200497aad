#include "pipeline/worker/job.h"

#include <fmt/core.h>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/text.h"
#include "metrics/families.h"

namespace tensorferry::pipeline {
namespace {

// The gateway's clock for a request runs a little ahead of a worker's.
constexpr Duration kDeadlineLead = std::chrono::milliseconds(50);
// How far an emit that may not wait may run ahead of a receiver.
constexpr std::int64_t kMostUnread = 64 * kMiB;

EdgeSetup SetupOf(const std::shared_ptr<Service>& service, const std::string& stage,
                  const std::string& request, const pb::Data& data) {
  const pb::Route& route = data.route();
  const std::uint32_t position = data.step().position();
  const auto is_in_route = [&](const pb::Route::Edge& edge) {
    return std::cmp_less_equal(std::max(edge.from(), edge.to()), route.stages_size());
  };
  if (std::cmp_greater_equal(position, route.stages_size()) || NameAt(route, position) != stage ||
      !std::ranges::all_of(route.edges(), is_in_route)) {
    throw Failure(Code::kDataLoss, "its first message is damaged, or is for another stage");
  }
  const Duration remaining(
      std::min<std::uint64_t>(route.remaining_nanoseconds(), Duration::max().count()));
  // A loss can show after the job has finished and gone.
  auto on_loss = [weak = std::weak_ptr(service), gateway = route.gateway(), request, stage,
                  described = DescribeRequest(route.client_id(), route.traceparent())](
                     const pb::Step& step, const Failure& failure) {
    if (const auto alive = weak.lock())
      ReportFailure(*alive, gateway, request, stage, described, step, failure);
  };
  return {request, route, base::After(base::Clock::now(), remaining), std::move(on_loss)};
}

}  // namespace

void ReportFailure(Service& service, const pb::Party& gateway, const std::string& request,
                   const std::string& stage, const std::string& described, const pb::Step& step,
                   const Failure& failure) {
  constexpr std::size_t kLongestText = 4 * kKiB;
  const std::string_view why = std::string_view(failure.what()).substr(0, kLongestText);
  base::Log(LogLevel::kWarning, "{} fails with {}: {}", described, NameOf(failure.code()), why);
  pb::Envelope envelope = EnvelopeFor(request);
  *envelope.mutable_failure()->mutable_step() = step;
  envelope.mutable_failure()->set_code(static_cast<std::uint32_t>(failure.code()));
  envelope.mutable_failure()->set_text(fmt::format(
      "stage {} ({}): {}", base::Quote(stage), base::Printable(service.endpoint().name()), why));
  service.SendFailure(ToPeer(gateway), envelope);
}

Job::Job(std::shared_ptr<Service> service, std::string stage, const std::string& request,
         const pb::Data& data)
    : service_(std::move(service)),
      stage_(std::move(stage)),
      step_(StepOf(data.step().position(), data.step().attempt())),
      outputs_(*service_, SetupOf(service_, stage_, request, data), step_.position(),
               [this](const pb::Reach& reach) {
                 pb::Envelope envelope;
                 *envelope.mutable_reach() = reach;
                 Tell(std::move(envelope));
               }),
      span_(route().traced() ? std::make_unique<Span>(route().traceparent()) : nullptr),
      traceparent_(span_ ? span_->traceparent() : route().traceparent()),
      inputs_(route(), step_.position()) {}

void Job::ReportSpans() const {
  if (!span_) return;
  pb::Envelope envelope;
  *envelope.mutable_spans() =
      span_->Report("stage " + stage_, outcome().value_or(Code::kCancelled),
                    {{"stage", stage_}, {"worker", service_->endpoint().name()}});
  // A gateway that has gone takes no spans, and that is no fault.
  service_->SendEnvelope(ToPeer(gateway()), envelope, [](const std::optional<Error>&) {});
}

void Job::Tell(pb::Envelope envelope) const {
  envelope.set_request(id());
  service_->SendEnvelope(ToPeer(gateway()), envelope);
}

void Job::Claim(std::uint32_t number) {
  pb::Envelope envelope;
  *envelope.mutable_claim() = step_;
  envelope.mutable_claim()->set_claim(number);
  Tell(std::move(envelope));
}

void Job::GiveLeaveBack() {
  pb::Envelope envelope;
  *envelope.mutable_queued() = step_;
  Tell(std::move(envelope));
}

void Job::SayWaiting() {
  pb::Envelope envelope;
  *envelope.mutable_waiting() = step_;
  Tell(std::move(envelope));
}

void Job::Receive(const pb::Data& data, const Message& message) {
  try {
    const base::MutexLock lock(mutex_);
    if (outcome_) return;
    inputs_.Accept(data, message);
  } catch (const Failure& failure) {
    return Fail(failure);
  }
  if (span_) {
    const pb::Route::Edge& edge = route().edges(static_cast<int>(data.step().edge()));
    span_->AddTransfer(data, message, NameAt(route(), edge.from()));
  }
  if (data.serial() == 0) GiveCredit();
  if (!data.end() || message.sender().instance == gateway().instance()) return;
  pb::Envelope envelope;
  *envelope.mutable_arrived() = data.step();
  Tell(std::move(envelope));
}

void Job::Grant(const pb::Credit& credit) {
  if (EdgeSender* const edge = outputs_.Find(credit.edge())) edge->Grant(credit.bytes());
  const base::MutexLock lock(mutex_);
  changed_.notify_all();
}

bool Job::End(Code code) {
  const base::MutexLock lock(mutex_);
  if (outcome_) return false;
  outcome_ = code;
  if (span_) span_->NoteEnd();
  inputs_.Clear();
  changed_.notify_all();
  if (const auto callback = std::exchange(on_cancel_, nullptr); callback && code != Code::kOk)
    callback();
  service_->recorder().Add(metrics::kStageRequests, {stage_, std::string(NameOf(code))});
  return true;
}

void Job::OnCancel(std::function<void()> callback) {
  const base::MutexLock lock(mutex_);
  if (!outcome_) on_cancel_.swap(callback);
  if (callback && outcome_.value_or(Code::kOk) != Code::kOk) callback();
}

void Job::Fail(const Failure& failure) {
  const bool late = base::Clock::now() >= deadline();
  const Failure reported =
      late ? Failure(Code::kDeadlineExceeded, "the deadline has passed") : failure;
  if (End(reported.code())) outputs_.setup().on_loss(step_, reported);
}

void Job::Cancel(Code code) {
  const bool late =
      code == Code::kDeadlineExceeded || base::Clock::now() + kDeadlineLead >= deadline();
  outputs_.Drop();
  if (!End(late ? Code::kDeadlineExceeded : Code::kCancelled)) return;
  base::Log(LogLevel::kDebug, "{} is cancelled",
            DescribeRequest(route().client_id(), route().traceparent()));
}

std::optional<StageInputs::Item> Job::Take() {
  std::optional<StageInputs::Item> item;
  try {
    const base::MutexLock lock(mutex_);
    item = inputs_.Take();
  } catch (const Failure& failure) {
    Fail(failure);
  }
  GiveCredit();
  return item;
}

// If credit is lost its sender would wait for ever, so the job fails. That does not apply to a
// sender that has sent its end, which may already have exited.
void Job::GiveCredit() {
  base::MutexLock lock(mutex_);
  const std::vector<StageInputs::Credit> credits = inputs_.TakeCredits();
  lock.unlock();
  for (const StageInputs::Credit& credit : credits) {
    const Service::Done on_loss = [weak = weak_from_this(),
                                   edge = credit.edge](const std::optional<Error>& error) {
      const auto job = error ? weak.lock() : nullptr;
      if (!job) return;
      base::MutexLock job_lock(job->mutex_);
      const bool is_needed = !job->inputs_.has_ended(edge);
      job_lock.unlock();
      if (is_needed) job->Fail(Failure::Of(*error));
    };
    service_->SendEnvelope(credit.sender, CreditFor(id(), credit.edge, credit.bytes),
                           credit.sender_has_ended ? nullptr : on_loss);
  }
}

Job::Backlog Job::backlog() const {
  const base::MutexLock lock(mutex_);
  return {inputs_.messages(), inputs_.has_work(), inputs_.has_only_the_end()};
}

std::optional<Code> Job::outcome() const {
  const base::MutexLock lock(mutex_);
  return outcome_;
}

void Job::WaitUntilEnded(base::Time until) const {
  base::MutexLock lock(mutex_);
  changed_.wait_until(lock, until, [this]() TF_REQUIRES(mutex_) { return outcome_.has_value(); });
}

bool Job::is_far_behind() const { return is_blocked() && outputs_.unread() > kMostUnread; }

void Job::RequireOpen() const {
  if (outcome())
    throw Cancelled(DescribeRequest(route().client_id(), route().traceparent()) + " has ended");
}

std::unique_ptr<Job, void (*)(Job*)> Job::CountAsProgress() {
  progress_ = base::kNever;
  return {this, [](Job* job) { job->NoteProgress(); }};
}

// If the send throws, the job fails too, so that a handler that catches the error cannot make a
// request with missing outputs succeed.
void Job::Emit(TensorList tensors, const std::string& meta, const std::string& to, bool may_wait) {
  const base::MutexLock sending(send_mutex_);
  const auto waiting = CountAsProgress();
  if (may_wait) {
    base::MutexLock lock(mutex_);
    changed_.wait(lock, [this]() TF_REQUIRES(mutex_) { return outcome_ || !is_blocked(); });
  }
  try {
    RequireOpen();
    if (!may_wait && is_far_behind()) {
      throw Exhausted(
          fmt::format("over {} of its outputs are unread. In an async handler, yield or use "
                      "emit_async, which wait",
                      base::FormatBytes(kMostUnread)));
    }
    outputs_.Send(tensors, meta, to, [this] { RequireOpen(); });
  } catch (const Cancelled&) {
    if (!outcome()) Cancel();
    if (!is_in_batches) throw;
  } catch (const std::exception& error) {
    const Failure failure = Failure::Of(error);
    const bool handlers_fault = failure.code() == Code::kInvalidArgument;
    Fail({handlers_fault ? Code::kInternal : failure.code(),
          fmt::format("cannot emit: {}", error.what())});
    throw;
  }
}

Buffer Job::Empty(std::vector<std::int64_t> shape, DType dtype) {
  if (!is_in_batches) RequireOpen();
  const Duration timeout =
      std::min<Duration>(service_->config().send_timeout,
                         is_in_batches ? Duration::max() : deadline() - base::Clock::now());
  const auto waiting = CountAsProgress();
  const base::Interrupt interrupt([this] { return !is_in_batches && outcome().has_value(); });
  try {
    return service_->endpoint().Empty(std::move(shape), dtype, timeout);
  } catch (const Error&) {
    RequireOpen();
    throw;
  }
}

void Job::Finish() {
  if (!send_mutex_.try_lock())
    return Fail({Code::kInternal, "a thread still emits, though the handler's call has returned"});
  const std::lock_guard<std::mutex> sending(send_mutex_, std::adopt_lock);
  if (!End(Code::kOk)) return;
  outputs_.End();
  // Otherwise the end of the client's edge says as much.
  if (!outputs_.reaches_client()) {
    pb::Envelope envelope;
    *envelope.mutable_finished() = step_;
    Tell(std::move(envelope));
  }
  base::Log(LogLevel::kDebug, "{} is done",
            DescribeRequest(route().client_id(), route().traceparent()));
}

}  // namespace tensorferry::pipeline
