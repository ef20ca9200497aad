#pragma once

#include <any>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tensorferry/endpoint.h"
#include "tensorferry/export.h"

// For writing a stage of a pipeline. docs/pipelines.md has the details.
namespace tensorferry {

namespace pipeline {
class Job;
}  // namespace pipeline

// One request, as one stage sees it. Any number of threads may use it, but Emit, Continue, Empty
// and state only during a call of the handler. Continue and the value of state have no lock.
class TENSORFERRY_API Request {
 public:
  explicit Request(std::shared_ptr<pipeline::Job> job) : job_(std::move(job)) {}

  // The client's id for it, or one that the gateway made.
  const std::string& id() const;
  // The client's W3C traceparent. It may be empty.
  const std::string& traceparent() const;
  // The client's parameters, as a JSON object.
  const std::string& parameters() const;
  Duration remaining() const;

  // Whether nobody wants the result any more: the client has gone, the deadline has passed, or
  // another stage has failed.
  bool cancelled() const;
  // Waits for that, for at most `time`. Returns whether it has come.
  bool WaitCancelled(Duration time) const;

  // Sends a message to the next stage, or from the last to the client. It waits while they are far
  // behind. If it throws, the request has ended, and catching that does not revive it.
  void Emit(TensorList tensors, const std::string& meta = {}) const;
  // Has `step` called after this call has returned, before the request's next message. While the
  // receiver is far behind, `step` waits without a thread. So a handler that emits once in each
  // step never makes other requests wait for a slow client. If the request ends, `step` is dropped.
  void Continue(std::function<void(const Request&)> step) const;
  // Endpoint::Empty, for an output that is not to be copied.
  Buffer Empty(std::vector<std::int64_t> shape, DType dtype) const;

  // The handler's, from the request's first message until its end or its cancel.
  std::any& state() const;

 private:
  friend class pipeline::Job;
  std::shared_ptr<pipeline::Job> job_;
};

// Called by `concurrency` threads, and for each request by one at a time, in order. An exception
// fails the request: with INVALID_ARGUMENT for InvalidArgument, and usually with INTERNAL.
// With a concurrency of 1, the thread that made it is the one that calls it.
class TENSORFERRY_API Handler {
 public:
  virtual ~Handler() = default;

  virtual void OnMessage(const Message& message, const Request& request) = 0;
  // After the last message of a request that has not been cancelled. It may emit.
  virtual void OnEnd(const Request&) {}
  // Once on each of those threads, one at a time, before the stage is ready. It is the place for
  // what each thread sets for itself, such as its CUDA device. An exception ends the worker.
  virtual void OnThreadStart() {}
};

// A stage's `options` in the pipeline file. Lists and mappings are JSON text.
using StageOptions = std::map<std::string, std::string>;
using HandlerFactory = std::function<std::unique_ptr<Handler>(const StageOptions&)>;

// The whole of main() for a stage's program, which `tensorferry worker` starts. It handles SIGTERM,
// SIGINT and SIGHUP, and returns the exit status. If the process then outlasts the stage's
// drain_timeout, it is ended with that status.
TENSORFERRY_API int WorkerMain(int argc, const char* const* argv, const HandlerFactory& make);

}  // namespace tensorferry
