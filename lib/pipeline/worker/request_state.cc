#include "pipeline/worker/request_state.h"

#include <algorithm>

namespace tensorferry {

using RequestStep = std::function<void(const Request&)>;

void pipeline::RequestState::TakeSteps(const Request& request) {
  RequestState& self = Of(request);
  while (self.continuation.has_value() && !self.is_cancelled() && !self.is_blocked())
    std::any_cast<RequestStep>(std::exchange(self.continuation, {}))(request);
}

const std::string& Request::id() const { return state_->route().client_id(); }
const std::string& Request::traceparent() const { return state_->traceparent(); }
const std::string& Request::parameters() const { return state_->route().parameters(); }
std::uint32_t Request::replica() const { return state_->replica; }
bool Request::cancelled() const { return state_->is_cancelled(); }
std::any& Request::state() const { return *state_->state; }

Duration Request::remaining() const {
  return std::max<Duration>(state_->deadline() - base::Clock::now(), Duration::zero());
}

bool Request::WaitCancelled(Duration time) const {
  state_->WaitUntilEnded(base::After(base::Clock::now(), time));
  return cancelled();
}

void Request::Emit(TensorList tensors, const std::string& meta, const std::string& to) const {
  state_->Emit(tensors, meta, to, true);
}

void Request::Fail(const std::exception& error) const {
  state_->Fail(pipeline::Failure::Of(error));
}
void Request::Continue(RequestStep step) const { state_->continuation = std::move(step); }

Buffer Request::Empty(std::vector<std::int64_t> shape, DType dtype) const {
  return state_->Empty(std::move(shape), dtype);
}

void Handler::OnMessage(const Message&, const Request&) {
  throw ConfigError("the handler has no OnMessage. For its OnBatch, give the stage `batch`");
}

void Handler::OnBatch(std::span<const Message> messages, std::span<const Request> requests) {
  for (std::size_t i = 0; i < messages.size(); ++i) {
    try {
      OnMessage(messages[i], requests[i]);
    } catch (const std::exception& error) {
      requests[i].Fail(error);
    }
  }
}

}  // namespace tensorferry
