#include "pipeline/worker/job.h"

#include <fmt/core.h>

#include "base/log.h"
#include "base/text.h"
#include "metrics/families.h"
#include "tensorferry/stage.h"

namespace tensorferry {
namespace pipeline {

void ReportFailure(Service& service, const pb::Party& gateway, const std::string& request,
                   const std::string& stage, const std::string& described, const Failure& failure) {
  constexpr std::size_t kLongestText = 4 * kKiB;
  const std::string_view why = std::string_view(failure.what()).substr(0, kLongestText);
  base::Log(LogLevel::kWarning, "{} fails with {}: {}", described, NameOf(failure.code()), why);
  pb::Envelope envelope = EnvelopeFor(request);
  envelope.mutable_failure()->set_code(static_cast<std::uint32_t>(failure.code()));
  envelope.mutable_failure()->set_text(fmt::format(
      "stage {} ({}): {}", base::Quote(stage), base::Printable(service.endpoint().name()), why));
  service.SendFailure(ToPeer(gateway), envelope);
}

std::shared_ptr<Job> Job::Start(std::shared_ptr<Service> service, std::string stage,
                                const std::string& request, const pb::Data& data) {
  const pb::Route& route = data.route();
  if (std::cmp_greater_equal(data.position(), route.hops_size()) ||
      route.hops(static_cast<int>(data.position())).stage() != stage) {
    throw Failure(Code::kDataLoss,
                  "its first message was lost or damaged, or is for another stage");
  }
  const Duration remaining(
      std::min<std::uint64_t>(route.remaining_nanoseconds(), Duration::max().count()));
  // A loss can show after the job has finished and gone.
  auto on_loss = [weak = std::weak_ptr(service), gateway = data.gateway(), request, stage,
                  described = DescribeRequest(route.client_id(), route.traceparent())](
                     const Failure& failure) {
    if (const auto alive = weak.lock())
      ReportFailure(*alive, gateway, request, stage, described, failure);
  };
  return std::shared_ptr<Job>(
      new Job(std::move(service), std::move(stage),
              {request, route, data.position() + 1, data.gateway(),
               base::After(base::Clock::now(), remaining), std::move(on_loss)}));
}

void Job::Receive(const pb::Data& data, const Message& message) {
  try {
    const base::MutexLock lock(mutex_);
    if (outcome_) return;
    queue_.push_back({input_.Accept(data, message), base::Clock::now()});
    end_received_ = data.end();
  } catch (const Failure& failure) {
    return Fail(failure);
  }
  if (!data.end() || data.position() == 0) return;
  pb::Envelope envelope = EnvelopeFor(id());
  envelope.mutable_complete()->set_position(data.position() - 1);
  service_->SendEnvelope(ToPeer(gateway()), envelope);
}

void Job::Grant(std::uint64_t bytes) {
  const base::MutexLock lock(mutex_);
  unacknowledged_ -= static_cast<std::int64_t>(std::min(bytes, 1024 * kGiB));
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
  if (End(reported.code())) setup_.on_loss(reported);
}

void Job::Cancel() {
  if (!End(Code::kCancelled)) return;
  base::Log(LogLevel::kDebug, "{} is cancelled",
            DescribeRequest(route().client_id(), route().traceparent()));
}

std::optional<Job::Item> Job::Take() {
  base::MutexLock lock(mutex_);
  if (queue_.empty()) return std::nullopt;
  Item item = std::move(queue_.front());
  queue_.pop_front();
  const auto credit = item.message ? input_.Take(id(), *item.message) : std::nullopt;
  const Peer sender = input_.sender();
  lock.unlock();
  if (credit && !end_received_) {
    // If the credit is lost the sender would wait for ever, so the job fails. That does not apply
    // to a sender that has sent its end, which may already have exited.
    service_->SendEnvelope(sender, *credit,
                           [weak = weak_from_this()](const std::optional<Error>& error) {
                             const auto job = error ? weak.lock() : nullptr;
                             if (job && !job->end_received_) job->Fail(Failure::Of(*error));
                           });
  }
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

// Runs `send`. If that throws, the job fails too, so that a handler that catches the error cannot
// make a request with missing outputs succeed.
void Job::Forward(const std::function<void()>& send) {
  RequireOpen();
  const bool is_first = !output_.receiver();
  try {
    send();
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
  if (!is_first || std::cmp_equal(setup_.position, route().hops_size())) return;
  pb::Envelope envelope = EnvelopeFor(id());
  envelope.mutable_passed()->set_position(setup_.position);
  *envelope.mutable_passed()->mutable_replica() = *output_.receiver();
  service_->SendEnvelope(ToPeer(gateway()), envelope);
}

void Job::Emit(TensorList tensors, const std::string& meta) {
  const base::MutexLock sending(send_mutex_);
  {
    base::MutexLock lock(mutex_);
    changed_.wait(lock, [this]() TF_REQUIRES(mutex_) {
      return outcome_ || std::cmp_less(unacknowledged_, kEdgeCreditBytes);
    });
  }
  std::uint64_t cost = 0;
  Forward([&]() TF_REQUIRES(send_mutex_) { cost = output_.Send(tensors, meta); });
  const base::MutexLock lock(mutex_);
  unacknowledged_ += static_cast<std::int64_t>(cost);
}

Buffer Job::Empty(std::vector<std::int64_t> shape, DType dtype) {
  RequireOpen();
  const Duration timeout =
      std::min<Duration>(service_->config().send_timeout, deadline() - base::Clock::now());
  return service_->endpoint().Empty(std::move(shape), dtype, timeout);
}

void Job::Finish() {
  const base::MutexLock sending(send_mutex_);
  Forward([&]() TF_REQUIRES(send_mutex_) { output_.End(); });
  if (!End(Code::kOk)) return;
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
std::any& Request::state() const { return job_->state; }

}  // namespace tensorferry
