#include "pipeline/worker/local_request.h"

#include <thread>

#include "endpoint/service_access.h"
#include "pipeline/spec/spec.h"

namespace tensorferry {
namespace pipeline {
namespace {

Config UnlistedConfig() {
  Config config = Config::FromEnvironment();
  config.listen.clear();
  config.advertise.clear();
  config.metrics_listen.clear();
  return config;
}

}  // namespace

LocalRequest::LocalRequest(const std::string& parameters)
    : deadline_(base::Clock::now() + GatewaySpec().request_timeout),
      receiver_({}, UnlistedConfig()),
      sender_({}, UnlistedConfig()) {
  route_.set_client_id("test");
  route_.set_parameters(parameters);
}

Message LocalRequest::Carry(TensorList tensors, const std::string& stage, const std::string& meta) {
  sender_.Send(receiver_.name(), tensors);
  return internal::FromStage(receiver_.Recv(), stage, meta);
}

Message LocalRequest::MakeInput(TensorList tensors, const std::string& meta) {
  const base::MutexLock lock(mutex_);
  return Carry(tensors, std::string(kClientName), meta);
}

std::vector<HandlerOutput> LocalRequest::TakeOutputs() {
  const base::MutexLock lock(mutex_);
  if (failure_ && failure_->code() == Code::kInvalidArgument)
    throw InvalidArgument(failure_->what());
  if (failure_) throw std::runtime_error(failure_->what());
  return std::exchange(outputs_, {});
}

bool LocalRequest::is_cancelled() const {
  const base::MutexLock lock(mutex_);
  return failure_.has_value();
}

void LocalRequest::WaitUntilEnded(base::Time until) const {
  if (!is_cancelled()) std::this_thread::sleep_until(std::min(until, deadline_));
}

void LocalRequest::Emit(TensorList tensors, const std::string& meta, const std::string& to, bool) {
  const base::MutexLock lock(mutex_);
  outputs_.push_back({Carry(tensors, "", meta), to});
}

Buffer LocalRequest::Empty(std::vector<std::int64_t> shape, DType dtype) {
  return sender_.Empty(std::move(shape), dtype);
}

void LocalRequest::Fail(const Failure& failure) {
  const base::MutexLock lock(mutex_);
  if (!failure_) failure_ = failure;
}

}  // namespace pipeline

std::vector<HandlerOutput> CallHandler(Handler& handler,
                                       const std::vector<std::vector<TensorRef>>& messages,
                                       const std::string& parameters) {
  const auto state = std::make_shared<pipeline::LocalRequest>(parameters);
  const Request request(state);
  handler.OnThreadStart();
  for (const std::vector<TensorRef>& tensors : messages) {
    const Message message = state->MakeInput(tensors, "");
    handler.OnBatch({&message, 1}, {&request, 1});
    pipeline::RequestState::TakeSteps(request);
    if (request.cancelled()) break;
  }
  request.cancelled() ? handler.OnCancel(request) : handler.OnEnd(request);
  pipeline::RequestState::TakeSteps(request);
  return state->TakeOutputs();
}

}  // namespace tensorferry
