#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "pipeline/worker/request_state.h"

namespace tensorferry::pipeline {

// A request with no worker, for a handler under test. Its messages pass between two endpoints, so
// they behave as real ones do.
class LocalRequest final : public RequestState {
 public:
  explicit LocalRequest(const std::string& parameters);

  // The tensors as a message from the client.
  Message MakeInput(TensorList tensors, const std::string& meta);
  // What has been emitted. Throws if the request has failed.
  std::vector<HandlerOutput> TakeOutputs();

  const pb::Route& route() const override { return route_; }
  base::Time deadline() const override { return deadline_; }
  bool is_cancelled() const override;
  void WaitUntilEnded(base::Time until) const override;
  bool is_blocked() const override { return false; }
  bool is_far_behind() const override { return false; }
  void Emit(TensorList tensors, const std::string& meta, const std::string& to,
            bool may_wait) override;
  Buffer Empty(std::vector<std::int64_t> shape, DType dtype) override;
  void Fail(const Failure& failure) override;

 private:
  Message Carry(TensorList tensors, const std::string& stage, const std::string& meta)
      TF_REQUIRES(mutex_);

  pb::Route route_;
  const base::Time deadline_;
  Endpoint receiver_;
  Endpoint sender_;
  mutable base::Mutex mutex_;
  std::vector<HandlerOutput> outputs_ TF_GUARDED_BY(mutex_);
  std::optional<Failure> failure_ TF_GUARDED_BY(mutex_);
};

}  // namespace tensorferry::pipeline
