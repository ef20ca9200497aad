#pragma once

#include <any>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tensorferry/endpoint.h"
#include "tensorferry/export.h"

// For writing a stage of a pipeline. docs/handlers.md has the details.
namespace tensorferry {

namespace pipeline {
class RequestState;
}  // namespace pipeline

// One request, as one stage sees it. Any number of threads may use it, but Emit, Continue, Empty
// and state only during a call of the handler. Continue and the value of state have no lock.
class TENSORFERRY_API Request {
 public:
  explicit Request(std::shared_ptr<pipeline::RequestState> state) : state_(std::move(state)) {}

  // The client's id for it, or one that the gateway made.
  const std::string& id() const;
  // The client's W3C traceparent. It may be empty.
  const std::string& traceparent() const;
  // The client's parameters, as a JSON object.
  const std::string& parameters() const;
  Duration remaining() const;
  // This worker's index among its stage's replicas.
  std::uint32_t replica() const;

  // Whether nobody wants the result any more: the client has gone, the deadline has passed, or
  // another stage has failed.
  bool cancelled() const;
  // Waits for that, for at most `time`. Returns whether it has come.
  bool WaitCancelled(Duration time) const;

  // Sends a message to each of the stage's receivers, or only `to` that stage or "$client". It
  // waits while they are far behind. If it throws, the request has ended, and catching that does
  // not revive it.
  void Emit(TensorList tensors, const std::string& meta = {}, const std::string& to = {}) const;
  // Ends this request as throwing `error` would, but no other of its batch.
  void Fail(const std::exception& error) const;
  // Has `step` called after this call has returned, before the request's next message. While the
  // receiver is far behind, `step` waits without a thread. So a handler that emits once in each
  // step never makes other requests wait for a slow client. If the request ends, `step` is dropped.
  void Continue(std::function<void(const Request&)> step) const;
  // Endpoint::Empty, for an output that is not to be copied.
  Buffer Empty(std::vector<std::int64_t> shape, DType dtype) const;

  // The handler's, from the request's first message until its end or its cancel.
  std::any& state() const;

 private:
  friend class pipeline::RequestState;
  std::shared_ptr<pipeline::RequestState> state_;
};

// Called by `concurrency` threads, and for each request by one at a time, in order. An exception
// fails the request: with INVALID_ARGUMENT for InvalidArgument, and usually with INTERNAL.
// With a concurrency of 1, the thread that made it is the one that calls it.
class TENSORFERRY_API Handler {
 public:
  virtual ~Handler() = default;

  virtual void OnMessage(const Message& message, const Request& request);
  // Instead of that, for a stage with `batch`: one message for each of several requests. An
  // exception fails them all. By default it calls OnMessage for each.
  virtual void OnBatch(std::span<const Message> messages, std::span<const Request> requests);
  // After the last message of a request that has not been cancelled. It may emit.
  virtual void OnEnd(const Request&) {}
  // For a request that the handler has seen, and that will never reach OnEnd.
  virtual void OnCancel(const Request&) {}
  // Once a second, on a thread of its own. While it is false, or throws, the worker is not ready.
  virtual bool IsHealthy() { return true; }
  // After the drain, when no other call runs.
  virtual void OnClose() {}
  // Once on each of those threads, one at a time, before the stage is ready. It is the place for
  // what each thread sets for itself, such as its CUDA device. An exception ends the worker.
  virtual void OnThreadStart() {}
};

// A stage's `options` in the pipeline file. Lists and mappings are JSON text.
using StageOptions = std::map<std::string, std::string>;
using HandlerFactory = std::function<std::unique_ptr<Handler>(const StageOptions&)>;

struct HandlerOutput {
  Message message;
  std::string to;  // As given to Emit.
};

// For a unit test or a debugger: runs one request through a handler on this thread, with no worker.
// Each message is a batch of one. If the request fails, this throws InvalidArgument where the
// client would get INVALID_ARGUMENT, and otherwise another std::exception.
TENSORFERRY_API std::vector<HandlerOutput> CallHandler(
    Handler& handler, const std::vector<std::vector<TensorRef>>& messages,
    const std::string& parameters = "{}");

// The whole of main() for a stage's program, which `tensorferry worker` starts. It handles SIGTERM,
// SIGINT and SIGHUP, and returns the exit status. If the process then outlasts the stage's
// drain_timeout, it is ended with that status.
TENSORFERRY_API int WorkerMain(int argc, const char* const* argv, const HandlerFactory& make);

}  // namespace tensorferry
