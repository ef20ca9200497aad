#include "pipeline/flow/flow.h"

#include <algorithm>
#include <utility>

namespace tensorferry::pipeline::flow {
namespace {

// So many replicas in a row may turn out to be unreachable or unwilling.
constexpr std::uint32_t kMostRefusals = 3;

}  // namespace

Flow::Flow(Graph graph, Actions& actions)
    : graph_(std::move(graph)),
      actions_(actions),
      stages_(graph_.stages),
      edges_(graph_.edges.size()) {}

bool Flow::IsCurrent(std::size_t stage, std::uint32_t attempt) const {
  if (ended_) return false;
  if (stage == Graph::kClient) return true;
  return stage < stages_.size() && stages_[stage].replica != 0 && stages_[stage].attempt == attempt;
}

bool Flow::CanMove(std::size_t stage) const {
  for (std::size_t i = 0; i < edges_.size(); ++i) {
    if (graph_.edges[i].to == stage && edges_[i].source_lost && !edges_[i].skipped) return false;
  }
  return stages_.at(stage).phase == Phase::kQueued;
}

bool Flow::HasSentEverything(std::size_t stage) const {
  for (std::size_t i = 0; i < edges_.size(); ++i) {
    if (graph_.edges[i].from == stage && !edges_[i].arrived && !edges_[i].skipped) return false;
  }
  return stages_[stage].phase == Phase::kFinished;
}

bool Flow::Needs(ReplicaId replica) const {
  for (std::size_t i = 0; i < stages_.size() && !ended_; ++i) {
    if (stages_[i].replica == replica && !HasSentEverything(i)) return true;
  }
  return !ended_ && std::ranges::any_of(graph_.edges, [&](const Graph::Edge& edge) {
    return edge.from != Graph::kClient && edge.to != Graph::kClient &&
           stages_[edge.from].replica == replica && stages_[edge.to].phase == Phase::kQueued;
  });
}

void Flow::SetPhase(std::size_t stage, Phase phase) {
  const Stage before = stages_[stage];
  stages_[stage].phase = phase;
  if (before.phase != phase) actions_.OnStageChanged(stage, before);
}

void Flow::Unbind(std::size_t stage) {
  const Stage before = stages_[stage];
  stages_[stage].phase = Phase::kUnbound;
  stages_[stage].replica = 0;
  for (std::size_t i = 0; i < edges_.size(); ++i) {
    if (graph_.edges[i].to == stage) edges_[i].arrived = false;
  }
  actions_.Recall(stage, before.replica, before.attempt);
  actions_.OnStageChanged(stage, before);
}

void Flow::Bind(std::size_t stage, ReplicaId replica, bool has_room) {
  if (CanMove(stage)) Unbind(stage);
  if (stages_[stage].phase != Phase::kUnbound) return;
  // The leave travels with an edge's first message. With a second edge it could arrive after the
  // replica had given it back.
  const bool may_start = has_room && std::ranges::count(graph_.edges, stage, &Graph::Edge::to) == 1;
  const Stage before = stages_[stage];
  stages_[stage] = {may_start ? Phase::kStarted : Phase::kQueued, replica, before.attempt + 1,
                    before.refusals, before.is_fed};
  actions_.OnStageChanged(stage, before);
  for (std::size_t i = 0; i < edges_.size(); ++i) {
    if (graph_.edges[i].to == stage && edges_[i].reached) actions_.Direct(i, may_start);
  }
}

void Flow::MarkReached(std::size_t edge) {
  edges_[edge].reached = true;
  const std::size_t stage = graph_.edges[edge].to;
  if (stage == Graph::kClient) return;
  for (std::size_t i = 0; i < edges_.size(); ++i) {
    if (graph_.edges[i].to == stage && !edges_[i].reached) return;
  }
  const Stage before = stages_[stage];
  stages_[stage].is_fed = true;
  if (before.replica != 0) actions_.OnStageChanged(stage, before);
}

void Flow::OnReach(std::size_t edge) {
  if (ended_ || edge >= edges_.size() || edges_[edge].reached) return;
  MarkReached(edge);
  const std::size_t stage = graph_.edges[edge].to;
  if (stage == Graph::kClient) return;
  if (stages_[stage].phase == Phase::kUnreached) SetPhase(stage, Phase::kUnbound);
  if (stages_[stage].replica != 0) actions_.Direct(edge, false);
}

void Flow::OnSkip(std::size_t edge) {
  if (ended_ || edge >= edges_.size() || edges_[edge].reached) return;
  Skip(edge);
  EndIfWhole();
}

void Flow::Skip(std::size_t edge) {
  edges_[edge].skipped = true;
  MarkReached(edge);
  const std::size_t stage = graph_.edges[edge].to;
  if (stage == Graph::kClient) return MarkArrived(edge);
  if (stages_[stage].replica != 0) return actions_.Direct(edge, false);
  for (std::size_t i = 0; i < edges_.size(); ++i) {
    if (graph_.edges[i].to == stage && !edges_[i].skipped) return;
  }
  MarkFinished(stage);
  for (std::size_t i = 0; i < edges_.size(); ++i) {
    if (graph_.edges[i].from == stage) Skip(i);
  }
}

void Flow::OnQueued(std::size_t stage, std::uint32_t attempt) {
  if (IsCurrent(stage, attempt) && stages_.at(stage).phase == Phase::kStarted)
    SetPhase(stage, Phase::kQueued);
}

void Flow::OnClaim(std::size_t stage, ReplicaId replica, std::uint32_t attempt,
                   std::uint32_t claim) {
  if (!IsCurrent(stage, attempt)) return actions_.Recall(stage, replica, attempt);
  if (stages_.at(stage).phase == Phase::kQueued) SetPhase(stage, Phase::kStarted);
  actions_.Start(stage, claim);
}

// An edge ends only after its source has finished, and that only after its own edges have arrived.
// So the news of any step also stands for all before it, whose own may be late or lost.
void Flow::MarkArrived(std::size_t edge) {
  edges_[edge].arrived = true;
  if (graph_.edges[edge].from != Graph::kClient) MarkFinished(graph_.edges[edge].from);
}

void Flow::MarkFinished(std::size_t stage) {
  if (stages_.at(stage).phase == Phase::kFinished) return;
  SetPhase(stage, Phase::kFinished);
  for (std::size_t i = 0; i < edges_.size(); ++i) {
    if (graph_.edges[i].to == stage) MarkArrived(i);
  }
}

void Flow::OnArrived(std::size_t edge, std::uint32_t attempt) {
  if (edge >= edges_.size() || !IsCurrent(graph_.edges[edge].to, attempt)) return;
  MarkArrived(edge);
  EndIfWhole();
}

void Flow::OnFinished(std::size_t stage, std::uint32_t attempt) {
  if (!IsCurrent(stage, attempt)) return;
  MarkFinished(stage);
  EndIfWhole();
}

void Flow::OnFailure(std::size_t stage, std::uint32_t attempt, const Failure& failure) {
  if (!IsCurrent(stage, attempt)) return;
  const bool may_retry = failure.code() == Code::kUnavailable && stage != Graph::kClient &&
                         CanMove(stage) && stages_[stage].refusals++ < kMostRefusals;
  may_retry ? Unbind(stage) : End(failure);
}

void Flow::OnLost(ReplicaId replica) {
  for (std::size_t stage = 0; stage < stages_.size() && !ended_; ++stage) {
    if (stages_[stage].replica != replica) continue;
    if (CanMove(stage)) {
      Unbind(stage);
    } else if (!HasSentEverything(stage)) {
      End(actions_.DescribeLoss(stage));
    } else {
      for (std::size_t i = 0; i < edges_.size(); ++i) {
        if (graph_.edges[i].from == stage) edges_[i].source_lost = true;
      }
    }
  }
}

void Flow::Fail(const Failure& failure) {
  if (!ended_) End(failure);
}

void Flow::EndIfWhole() {
  const auto is_finished = [](const Stage& stage) { return stage.phase == Phase::kFinished; };
  if (std::ranges::all_of(edges_, &Edge::arrived) && std::ranges::all_of(stages_, is_finished))
    End(std::nullopt);
}

void Flow::End(const std::optional<Failure>& failure) {
  ended_ = true;
  for (std::size_t i = 0; i < stages_.size(); ++i) SetPhase(i, Phase::kFinished);
  actions_.OnEnd(failure);
}

}  // namespace tensorferry::pipeline::flow
