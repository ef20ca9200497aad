#pragma once

#include <map>
#include <set>
#include <string>

#include "gateway/routing/routed_request.h"

namespace tensorferry::gateway {

// Binds each stage of a request to a replica, and moves queued work to replicas that are free. It
// is not thread-safe.
class Scheduler {
 public:
  Scheduler(ReplicaSet& replicas, pipeline::Service& service)
      : replicas_(replicas), service_(service) {}

  // Begins the request once each stage of its pipeline has a ready replica.
  void Add(RoutedRequest& request);
  // These only take note. Run acts on it.
  void OnStageChanged(RoutedRequest& request, std::size_t stage, const Flow::Stage& before);
  void OnReplicaChanged(const std::string& stage);
  void Run();
  // Fails the requests that have waited for a replica for peer_timeout.
  void Tick(base::Time now);

 private:
  using Rank = std::pair<std::uint64_t, std::uint64_t>;
  struct Waiting {
    RoutedRequest* request = nullptr;
    std::size_t stage = 0;
    base::Time since;
  };
  using Queue = std::map<Rank, Waiting>;

  struct StageQueues {
    Queue unbound;
    // By replica: what it has not started. Those with an affinity stay, and are only counted.
    std::map<std::uint64_t, Queue> movable;
    std::map<std::uint64_t, std::size_t> queued;
  };

  void Count(RoutedRequest& request, std::size_t stage, const Flow::Stage& state, int change);
  void BeginReady();
  void BindUnbound(const std::string& name, StageQueues& queues);
  // Null if the request must wait. Throws Failure.
  ReplicaSet::Replica* Choose(RoutedRequest& request, std::size_t stage);
  void Rebalance(const std::string& name, StageQueues& queues);
  bool MoveOneTo(ReplicaSet::Replica& replica, StageQueues& queues);

  ReplicaSet& replicas_;
  pipeline::Service& service_;
  Queue unbegun_;
  std::map<std::string, StageQueues> stages_;
  std::set<std::string> changed_;
  bool may_begin_ = false;
};

}  // namespace tensorferry::gateway
