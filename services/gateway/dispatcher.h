#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "gateway/replica_set.h"
#include "pipeline/edge.h"

namespace tensorferry::gateway {

using pipeline::Code;
using pipeline::Failure;

// Sends requests into pipelines and follows them until they come out. Thread-safe.
class Dispatcher {
 public:
  class RoutedRequest;

  Dispatcher(const pipeline::Spec& spec, pipeline::Service& service);
  // Closes the service.
  ~Dispatcher();
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;

  bool IsReady(const pipeline::PipelineSpec& pipeline) const;

 private:
  void Handle(const pb::Envelope& envelope, const Message& message);
  Duration Tick();
  void Fail(const std::string& id, const Failure& failure);
  void TellToCancel(const pb::Party& party, const std::string& id);

  pipeline::Service& service_;
  const std::uint64_t first_id_;
  pb::Party self_;

  mutable base::Mutex mutex_;
  std::condition_variable replicas_changed_;
  ReplicaSet replicas_ TF_GUARDED_BY(mutex_);
  std::map<std::string, RoutedRequest*> requests_ TF_GUARDED_BY(mutex_);
  std::uint64_t started_ TF_GUARDED_BY(mutex_) = 0;

  std::thread thread_;
};

// One request in a pipeline, for one thread at a time. Its calls throw Failure, and their waits end
// with a base::Interrupt. Destroying it before the end cancels the request everywhere.
class Dispatcher::RoutedRequest {
 public:
  // Chooses the route, waiting a while for a stage that has no ready replica. `route` comes with
  // everything but the hops.
  RoutedRequest(Dispatcher& dispatcher, const pipeline::PipelineSpec& pipeline, pb::Route route,
                base::Time deadline);
  ~RoutedRequest();
  RoutedRequest(const RoutedRequest&) = delete;
  RoutedRequest& operator=(const RoutedRequest&) = delete;

  // Sends the request's one input message.
  void Send(TensorList tensors, const std::string& meta);
  // The next output, or nothing after the last.
  std::optional<Message> Next();

 private:
  friend class Dispatcher;

  struct Hop {
    pb::Party replica;      // The first choice, until it is known to hold the request.
    bool holds = false;     // It has been sent the request.
    bool complete = false;  // The next hop has all that it had to send.
  };

  // The dispatcher calls these with its lock held. They assert that instead of requiring it, since
  // the analysis cannot tell that the caller is `dispatcher_`.
  void Handle(const pb::Envelope& envelope, const Message& message);
  void Fail(const Failure& failure);
  void Check(const std::set<std::uint64_t>& live);
  bool Needs(std::uint64_t instance) const;

  void OnPassed(std::size_t position, const pb::Party& replica) TF_REQUIRES(dispatcher_.mutex_);
  void OnComplete(std::size_t position) TF_REQUIRES(dispatcher_.mutex_);
  void OnFailure(const Failure& failure) TF_REQUIRES(dispatcher_.mutex_);
  void CancelEverywhere() TF_REQUIRES(dispatcher_.mutex_);

  const std::string& id() const { return output_->setup().request; }

  Dispatcher& dispatcher_;
  std::optional<pipeline::EdgeSender> output_;
  pipeline::EdgeReceiver input_ TF_GUARDED_BY(dispatcher_.mutex_);
  std::condition_variable changed_;
  std::vector<Hop> hops_ TF_GUARDED_BY(dispatcher_.mutex_);
  std::deque<Message> outputs_ TF_GUARDED_BY(dispatcher_.mutex_);
  std::optional<Failure> failure_ TF_GUARDED_BY(dispatcher_.mutex_);
  base::Time fail_at_ TF_GUARDED_BY(dispatcher_.mutex_) = base::kNever;
  bool ended_ TF_GUARDED_BY(dispatcher_.mutex_) =
      false;  // With or without a failure. Outputs may still be waiting.
};

}  // namespace tensorferry::gateway
