#include "gateway/routing/scheduler.h"

#include <fmt/core.h>

#include <vector>

#include "base/text.h"
#include "metrics/families.h"

namespace tensorferry::gateway {
namespace {

using Phase = Flow::Phase;

Failure NoReplica(const std::string& stage) {
  return {Code::kUnavailable, fmt::format("stage {} has no ready replica", base::Quote(stage))};
}

}  // namespace

void Scheduler::Add(RoutedRequest& request) {
  // A sequence that is under way may go on at replicas that are draining.
  const bool has_replicas = request.affinity() != nullptr && request.affinity()->is_sequence &&
                            !request.affinity()->replicas.empty();
  if (has_replicas || replicas_.FirstUnreadyStage(request.pipeline()) == nullptr)
    return request.Begin();
  unbegun_.emplace(request.rank(), Waiting{&request, 0, base::Clock::now()});
}

void Scheduler::Count(RoutedRequest& request, std::size_t stage, const Flow::Stage& state,
                      int change) {
  StageQueues& queues = stages_[request.pipeline().stages[stage]];
  const auto update = [&](Queue& queue) {
    if (change > 0) queue.emplace(request.rank(), Waiting{&request, stage, base::Clock::now()});
    if (change < 0) queue.erase(request.rank());
  };
  if (state.phase == Phase::kUnbound) update(queues.unbound);
  if (state.phase != Phase::kQueued && state.phase != Phase::kStarted) return;
  // A join that lacks a source wants no thread yet.
  if (request.pipeline().intakes[stage].join && !state.is_fed) return;
  if (ReplicaSet::Replica* const replica = replicas_.Find(state.replica)) replica->load += change;
  if (state.phase != Phase::kQueued) return;
  if (request.affinity() == nullptr) update(queues.movable[state.replica]);
  queues.queued[state.replica] += change;
  if (queues.queued[state.replica] != 0) return;
  queues.queued.erase(state.replica);
  queues.movable.erase(state.replica);
}

void Scheduler::OnStageChanged(RoutedRequest& request, std::size_t stage,
                               const Flow::Stage& before) {
  if (request.flow().ended()) unbegun_.erase(request.rank());
  Count(request, stage, before, -1);
  Count(request, stage, request.flow().stage(stage), 1);
  changed_.insert(request.pipeline().stages[stage]);
}

void Scheduler::OnReplicaChanged(const std::string& stage) {
  if (stages_.contains(stage)) changed_.insert(stage);
  may_begin_ = true;
}

void Scheduler::Run() {
  if (std::exchange(may_begin_, false)) BeginReady();
  while (!changed_.empty()) {
    const std::string name = *changed_.begin();
    StageQueues& queues = stages_[name];
    BindUnbound(name, queues);
    Rebalance(name, queues);
    changed_.erase(name);
  }
}

void Scheduler::BeginReady() {
  for (auto next = unbegun_.begin(); next != unbegun_.end();) {
    RoutedRequest& request = *(next++)->second.request;
    if (replicas_.FirstUnreadyStage(request.pipeline()) != nullptr) continue;
    unbegun_.erase(request.rank());
    request.Begin();
  }
}

void Scheduler::BindUnbound(const std::string& name, StageQueues& queues) {
  for (auto next = queues.unbound.begin(); next != queues.unbound.end();) {
    const Waiting waiting = (next++)->second;
    Flow& flow = waiting.request->flow();
    try {
      const ReplicaSet::Replica* const replica = Choose(*waiting.request, waiting.stage);
      // One that has just died is still listed, and would use up the request's refusals.
      if (replica == nullptr || !service_.IsReachable(replica->instance())) continue;
      if (Affinity* const affinity = waiting.request->affinity())
        affinity->replicas[name] = replica->instance();
      const bool has_room = replica->IsFree() && replica->Busyness() < 1 &&
                            !queues.queued.contains(replica->instance());
      flow.Bind(waiting.stage, replica->instance(), has_room);
    } catch (const Failure& failure) {
      flow.Fail(failure);
    }
  }
}

ReplicaSet::Replica* Scheduler::Choose(RoutedRequest& request, std::size_t stage) {
  const std::string& name = request.pipeline().stages[stage];
  const Affinity* const affinity = request.affinity();
  if (affinity == nullptr) return replicas_.Choose(name, request.NodeBefore(stage));
  const auto earlier = affinity->replicas.find(name);
  const bool has_one = earlier != affinity->replicas.end();
  ReplicaSet::Replica* const replica = has_one ? replicas_.Find(earlier->second) : nullptr;
  if (affinity->is_sequence) {
    if (!has_one) return replicas_.Choose(name, request.NodeBefore(stage));
    if (replica != nullptr) return replica;
    throw Failure(
        Code::kUnavailable,
        fmt::format("stage {}: the worker that had the sequence was lost", base::Quote(name)));
  }
  const bool serves = replica != nullptr && replica->status.state() == pb::STATE_READY &&
                      service_.IsReachable(replica->instance());
  return serves ? replica : replicas_.Choose(name, request.NodeBefore(stage), affinity->id);
}

void Scheduler::Rebalance(const std::string& name, StageQueues& queues) {
  if (queues.movable.empty()) return;
  for (ReplicaSet::Replica* const replica : replicas_.Candidates(name)) {
    while (replica->IsFree() && !queues.queued.contains(replica->instance()) &&
           MoveOneTo(*replica, queues)) {
      service_.recorder().Add(metrics::kGatewayMoves, {name});
    }
  }
}

// Takes the best request that waits at a replica which is not about to claim it.
bool Scheduler::MoveOneTo(ReplicaSet::Replica& replica, StageQueues& queues) {
  const Queue::value_type* best = nullptr;
  for (auto& [instance, queue] : queues.movable) {
    while (!queue.empty() &&
           !queue.begin()->second.request->flow().CanMove(queue.begin()->second.stage))
      queue.erase(queue.begin());
    const ReplicaSet::Replica* const holder = replicas_.Find(instance);
    if (queue.empty() || (holder != nullptr && holder->IsFree())) continue;
    if (best == nullptr || queue.begin()->first < best->first) best = &*queue.begin();
  }
  if (best == nullptr) return false;
  const Waiting waiting = best->second;
  waiting.request->flow().Bind(waiting.stage, replica.instance(), replica.Busyness() < 1);
  return true;
}

void Scheduler::Tick(base::Time now) {
  std::vector<std::pair<RoutedRequest*, std::string>> late;
  const auto is_late = [&](const Waiting& waiting) {
    return now - waiting.since >= service_.config().peer_timeout;
  };
  for (const auto& [rank, waiting] : unbegun_) {
    const std::string* const stage = replicas_.FirstUnreadyStage(waiting.request->pipeline());
    if (stage != nullptr && is_late(waiting)) late.emplace_back(waiting.request, *stage);
  }
  for (const auto& [name, queues] : stages_) {
    for (const auto& [rank, waiting] : queues.unbound) {
      if (is_late(waiting)) late.emplace_back(waiting.request, name);
    }
    // A replica becomes suspect by its silence, which no event tells of.
    if (!queues.movable.empty() || !queues.unbound.empty()) changed_.insert(name);
  }
  for (const auto& [request, stage] : late) request->flow().Fail(NoReplica(stage));
}

}  // namespace tensorferry::gateway
