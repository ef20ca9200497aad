#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/mutex.h"
#include "gateway/routing/scheduler.h"

namespace tensorferry::gateway {

// Sends requests into pipelines and follows them until they come out. No call waits. Thread-safe.
class Dispatcher {
 public:
  struct Submission {
    const pipeline::PipelineSpec& pipeline;
    pb::Route route;  // Without its graph and its gateway.
    base::Time deadline;
    std::string session;
    std::shared_ptr<Affinity> sequence;
    pipeline::Span* span;  // Null unless it is traced.
    // Called once after Next has found nothing, when that is no longer so. No lock is held.
    std::function<void()> on_output;
    std::function<void()> on_input_room;  // The same for AddInput.
  };

  // `on_spans` gets what workers report of traced requests.
  Dispatcher(const pipeline::Spec& spec, pipeline::Service& service,
             std::function<void(const pb::Spans&)> on_spans);
  ~Dispatcher() { Close(); }
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;

  bool IsReady(const pipeline::PipelineSpec& pipeline) const;

  // The result is for the calls below, and lives until Remove.
  RoutedRequest& Submit(Submission submission);
  // Adds the message, if there is one, and then ends the inputs if it `is_last`. Returns whether
  // there is room for more.
  bool AddInput(RoutedRequest& request, const std::optional<internal::HeldTensors>& tensors,
                const std::string& meta, bool is_last);
  RoutedRequest::Output Next(RoutedRequest& request);
  // Unless the request has ended, this cancels it everywhere, with that status.
  void Remove(RoutedRequest& request, Code code);

  std::shared_ptr<Affinity> OpenSequence();
  // Has its replicas drop its state.
  void CloseSequence(const std::shared_ptr<Affinity>& sequence);

  // Closes the service.
  void Close();

 private:
  struct InputLoss {
    std::string request;
    pb::Step step;
    Failure failure;
  };

  void Handle(const pb::Envelope& envelope, const Message& message);
  void OnDamage(const std::string& request, const Failure& failure);
  Duration Tick();
  void HandleInputLosses() TF_REQUIRES(mutex_);
  bool Needs(const ReplicaSet::Replica& replica) TF_REQUIRES(mutex_);
  // A function that has `wake` called once the lock has been released.
  std::function<void()> Deferred(std::function<void()> wake);
  void WakeReaders() TF_EXCLUDES(mutex_);

  pipeline::Service& service_;
  const std::function<void(const pb::Spans&)> on_spans_;
  const pb::Party self_;
  const std::uint64_t first_id_;

  mutable base::Mutex mutex_;
  ReplicaSet replicas_ TF_GUARDED_BY(mutex_);
  Scheduler scheduler_ TF_GUARDED_BY(mutex_);
  Sessions sessions_ TF_GUARDED_BY(mutex_);
  std::set<std::shared_ptr<Affinity>> sequences_ TF_GUARDED_BY(mutex_);
  std::unordered_map<std::string, RoutedRequest> requests_ TF_GUARDED_BY(mutex_);
  std::uint64_t serial_ TF_GUARDED_BY(mutex_) = 0;
  base::Time next_check_ TF_GUARDED_BY(mutex_);
  std::vector<std::function<void()>> due_wakes_ TF_GUARDED_BY(mutex_);

  // A loss can be reported from under `mutex_`, so it waits here for the next tick.
  base::Mutex losses_mutex_;
  std::vector<InputLoss> losses_ TF_GUARDED_BY(losses_mutex_);

  std::thread thread_;
};

}  // namespace tensorferry::gateway
