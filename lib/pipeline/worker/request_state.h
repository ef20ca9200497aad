#pragma once

#include <any>
#include <memory>
#include <string>
#include <vector>

#include "pipeline/service.h"
#include "pipeline/status.h"
#include "tensorferry/stage.h"

namespace tensorferry::pipeline {

// What lies behind a Request: a worker's job, or a call in a test. Thread-safe, but for its fields.
class RequestState {
 public:
  static RequestState& Of(const Request& request) { return *request.state_; }

  virtual ~RequestState() = default;

  virtual const pb::Route& route() const = 0;
  virtual const std::string& traceparent() const { return route().traceparent(); }
  virtual base::Time deadline() const = 0;
  virtual bool is_cancelled() const = 0;
  virtual void WaitUntilEnded(base::Time until) const = 0;
  // Whether a receiver is behind, so that the call should give its thread back.
  virtual bool is_blocked() const = 0;
  // So much so that an emit must wait.
  virtual bool is_far_behind() const = 0;

  // Without `may_wait` it does not wait for a receiver, and fails if that is far behind.
  virtual void Emit(TensorList tensors, const std::string& meta, const std::string& to,
                    bool may_wait) = 0;
  virtual Buffer Empty(std::vector<std::int64_t> shape, DType dtype) = 0;
  virtual void Fail(const Failure& failure) = 0;

  // Takes the steps that a handler in C++ has passed to Continue, until it is blocked.
  static void TakeSteps(const Request& request);

  std::uint32_t replica = 0;
  // The requests of a sequence share it.
  std::shared_ptr<std::any> state = std::make_shared<std::any>();
  // The rest of a call that has given its thread back.
  std::any continuation;
};

}  // namespace tensorferry::pipeline
