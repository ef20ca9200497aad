#include "pipeline/worker/job.h"

#include <fmt/core.h>

#include "base/log.h"
#include "base/text.h"
#include "metrics/families.h"
#include "tensorferry/stage.h"

namespace tensorferry {
namespace pipeline {
namespace {

// The gateway's clock for a request runs a little ahead of a worker's.
constexpr Duration kDeadlineLead = std::chrono::milliseconds(50);

EdgeSender::Setup OutputOf(const std::shared_ptr<Service>& service, const std::string& stage,
                           const std::string& request, const pb::Data& data) {
  const pb::Route& route = data.route();
  const std::uint32_t position = data.step().position();
  if (std::cmp_greater_equal(position, route.stages_size()) ||
      route.stages(static_cast<int>(position)) != stage) {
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
  return {request, route, position + 1, base::After(base::Clock::now(), remaining),
          std::move(on_loss)};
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
      step_(data.step()),
      output_(*service_, OutputOf(service_, stage_, request, data)) {}

void Job::Receive(const pb::Data& data, const Message& message) {
  try {
    const base::MutexLock lock(mutex_);
    if (outcome_) return;
    queue_.push_back({input_.Accept(data, message), base::Clock::now()});
    end_received_ = data.end();
  } catch (const Failure& failure) {
    return Fail(failure);
  }
  if (data.end() && step_.position() != 0) Tell(&pb::Envelope::mutable_arrived);
}

void Job::Tell(pb::Step* (pb::Envelope::*field)()) {
  pb::Envelope envelope = EnvelopeFor(id());
  *(envelope.*field)() = step_;
  service_->SendEnvelope(ToPeer(gateway()), envelope);
}

void Job::Claim(std::uint32_t number) {
  pb::Envelope envelope = EnvelopeFor(id());
  *envelope.mutable_claim() = step_;
  envelope.mutable_claim()->set_claim(number);
  service_->SendEnvelope(ToPeer(gateway()), envelope);
}

void Job::AskForReceiver() {
  pb::Envelope envelope = EnvelopeFor(id());
  envelope.mutable_reach()->set_position(output_.setup().position);
  service_->SendEnvelope(ToPeer(gateway()), envelope);
}

void Job::Grant(std::uint64_t bytes) {
  output_.Grant(bytes);
  const base::MutexLock lock(mutex_);
  changed_.notify_all();
}

bool Job::End(Code code) {
  const base::MutexLock lock(mutex_);
  if (outcome_) return false;
  outcome_ = code;
  queue_.clear();
  changed_.notify_all();
  service_->recorder().Add(metrics::kStageRequests, {stage_, std::string(NameOf(code))});
  return true;
}

void Job::Fail(const Failure& failure) {
  const bool late = base::Clock::now() >= deadline();
  const Failure reported =
      late ? Failure(Code::kDeadlineExceeded, "the deadline has passed") : failure;
  if (End(reported.code())) output_.setup().on_loss(step_, reported);
}

void Job::Cancel(Code code) {
  const bool late =
      code == Code::kDeadlineExceeded || base::Clock::now() + kDeadlineLead >= deadline();
  output_.Drop();
  if (!End(late ? Code::kDeadlineExceeded : Code::kCancelled)) return;
  base::Log(LogLevel::kDebug, "{} is cancelled",
            DescribeRequest(route().client_id(), route().traceparent()));
}

std::optional<Job::Item> Job::Take() {
  base::MutexLock lock(mutex_);
  if (queue_.empty()) return std::nullopt;
  Item item = std::move(queue_.front());
  queue_.pop_front();
  const std::uint64_t credit = item.message ? input_.Read(*item.message) : 0;
  const bool is_first = !std::exchange(has_started_, true);
  if (!is_first && (credit == 0 || end_received_)) return item;
  const Peer sender = input_.sender();
  lock.unlock();
  // If the credit is lost the sender would wait for ever, so the job fails. That does not apply to
  // a sender that has sent its end, which may already have exited.
  Service::Done on_loss = [weak = weak_from_this()](const std::optional<Error>& error) {
    const auto job = error ? weak.lock() : nullptr;
    if (job && !job->end_received_) job->Fail(Failure::Of(*error));
  };
  service_->SendEnvelope(sender, CreditFor(id(), credit),
                         end_received_ ? nullptr : std::move(on_loss));
  return item;
}

Job::Backlog Job::backlog() const {
  const base::MutexLock lock(mutex_);
  return {queue_.size(), !queue_.empty() && !queue_.front().message};
}

std::optional<Code> Job::outcome() const {
  const base::MutexLock lock(mutex_);
  return outcome_;
}

bool Job::WaitUntilEnded(base::Time until) const {
  base::MutexLock lock(mutex_);
  return changed_.wait_until(lock, until,
                             [this]() TF_REQUIRES(mutex_) { return outcome_.has_value(); });
}

void Job::RequireOpen() const {
  if (outcome())
    throw Cancelled(DescribeRequest(route().client_id(), route().traceparent()) + " has ended");
}

void Job::AnnounceOutput() {
  if (!std::exchange(is_announced_, true) && !output_.leads_to_client()) AskForReceiver();
}

// If the send throws, the job fails too, so that a handler that catches the error cannot make a
// request with missing outputs succeed.
void Job::Emit(TensorList tensors, const std::string& meta) {
  const base::MutexLock sending(send_mutex_);
  progress_ = base::kNever;
  const std::unique_ptr<Job, void (*)(Job*)> at_return(this, [](Job* job) { job->NoteProgress(); });
  {
    base::MutexLock lock(mutex_);
    changed_.wait(lock, [this]() TF_REQUIRES(mutex_) { return outcome_ || !output_.is_blocked(); });
  }
  RequireOpen();
  AnnounceOutput();
  try {
    output_.Send(tensors, meta, [this] { RequireOpen(); });
  } catch (const Cancelled&) {
    Cancel();
    throw;
  } catch (const std::exception& error) {
    const Failure failure = Failure::Of(error);
    const bool handlers_fault = failure.code() == Code::kInvalidArgument;
    Fail({handlers_fault ? Code::kInternal : failure.code(),
          fmt::format("cannot emit: {}", error.what())});
    throw;
  }
}

Buffer Job::Empty(std::vector<std::int64_t> shape, DType dtype) {
  RequireOpen();
  const Duration timeout =
      std::min<Duration>(service_->config().send_timeout, deadline() - base::Clock::now());
  return service_->endpoint().Empty(std::move(shape), dtype, timeout);
}

void Job::Finish() {
  if (!send_mutex_.try_lock())
    return Fail({Code::kInternal, "a thread still emits, though the handler's call has returned"});
  const std::lock_guard sending(send_mutex_, std::adopt_lock);
  send_mutex_.AssertHeld();
  if (!End(Code::kOk)) return;
  AnnounceOutput();
  output_.End();
  if (!output_.leads_to_client()) Tell(&pb::Envelope::mutable_finished);
  base::Log(LogLevel::kDebug, "{} is done",
            DescribeRequest(route().client_id(), route().traceparent()));
}

}  // namespace pipeline

const std::string& Request::id() const { return job_->route().client_id(); }
const std::string& Request::traceparent() const { return job_->route().traceparent(); }
const std::string& Request::parameters() const { return job_->route().parameters(); }
Duration Request::remaining() const {
  return std::max<Duration>(job_->deadline() - base::Clock::now(), Duration::zero());
}
bool Request::cancelled() const {
  return job_->outcome().value_or(pipeline::Code::kOk) != pipeline::Code::kOk;
}

bool Request::WaitCancelled(Duration time) const {
  return job_->WaitUntilEnded(base::After(base::Clock::now(), time)) && cancelled();
}

void Request::Emit(TensorList tensors, const std::string& meta) const { job_->Emit(tensors, meta); }
Buffer Request::Empty(std::vector<std::int64_t> shape, DType dtype) const {
  return job_->Empty(std::move(shape), dtype);
}
std::any& Request::state() const { return *job_->state; }
void Request::Continue(std::function<void(const Request&)> step) const {
  job_->continuation = std::move(step);
}

}  // namespace tensorferry
