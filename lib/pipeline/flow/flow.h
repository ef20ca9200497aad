#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "pipeline/flow/graph.h"
#include "pipeline/status.h"

namespace tensorferry::pipeline::flow {

using ReplicaId = std::uint64_t;

// One request at the gateway, as a set of edges. It has no I/O, clock or lock.
//
// A stage is bound to a replica when the first edge reaches it. Until that replica starts, the
// sources of its edges keep what they have sent, so the stage can be bound again. A replica starts
// only with the flow's leave, so no two run the same request. The request is OK once every edge has
// arrived whole. News of an earlier attempt, or after the end, is ignored.
class Flow {
 public:
  enum class Phase : std::uint8_t {
    kUnreached,
    kUnbound,  // It needs a replica.
    kQueued,
    kStarted,   // Its handler may have been called.
    kFinished,  // Or the request has ended.
  };

  struct Stage {
    Phase phase = Phase::kUnreached;
    ReplicaId replica = 0;  // 0 while it has none.
    std::uint32_t attempt = 0;
    std::uint32_t refusals = 0;
    bool is_fed = false;  // Every edge has reached it.
  };

  // What the flow has its owner do. None of these may call the flow, except to read it.
  class Actions {
   public:
    virtual ~Actions() = default;
    // Tells the edge's source to send everything to the present replica of its target.
    virtual void Direct(std::size_t edge, bool may_start) = 0;
    // Tells the stage's replica that it may start.
    virtual void Start(std::size_t stage, std::uint32_t claim) = 0;
    // Tells a replica to forget the request, up to this attempt.
    virtual void Recall(std::size_t stage, ReplicaId replica, std::uint32_t attempt) = 0;
    virtual void OnStageChanged(std::size_t stage, const Stage& before) = 0;
    virtual Failure DescribeLoss(std::size_t stage) = 0;
    // Called once, with nothing if the request is OK.
    virtual void OnEnd(const std::optional<Failure>& failure) = 0;
  };

  Flow(Graph graph, Actions& actions);

  const Graph& graph() const { return graph_; }
  const Stage& stage(std::size_t index) const { return stages_.at(index); }
  bool ended() const { return ended_; }
  bool is_skipped(std::size_t edge) const { return edges_.at(edge).skipped; }
  // Whether news of this attempt still counts.
  bool IsCurrent(std::size_t stage, std::uint32_t attempt) const;
  // Whether the stage is queued, and its sources can still send to another replica.
  bool CanMove(std::size_t stage) const;
  // Whether this replica has work left for the request, or may have to send its outputs again.
  bool Needs(ReplicaId replica) const;

  // For a stage that is unbound, or that can move. `has_room` saves the replica its claim.
  void Bind(std::size_t stage, ReplicaId replica, bool has_room);
  void Fail(const Failure& failure);

  // The edge's source has a message, or its end.
  void OnReach(std::size_t edge);
  // Instead of that: the edge has ended with nothing that its target wants. A stage whose edges all
  // do so is skipped, and so are its own edges. For any other, the gateway takes the source's
  // place.
  void OnSkip(std::size_t edge);
  // The replica has no thread for the request after all, and will claim it later.
  void OnQueued(std::size_t stage, std::uint32_t attempt);
  // A replica has a thread for the request. This one answers even an earlier attempt.
  void OnClaim(std::size_t stage, ReplicaId replica, std::uint32_t attempt, std::uint32_t claim);
  // The edge's target has its end, and every message before it. The client's attempt is 0.
  void OnArrived(std::size_t edge, std::uint32_t attempt);
  void OnFinished(std::size_t stage, std::uint32_t attempt);
  // The stage has failed, or could not be sent to.
  void OnFailure(std::size_t stage, std::uint32_t attempt, const Failure& failure);
  void OnLost(ReplicaId replica);

 private:
  struct Edge {
    bool reached = false;
    bool arrived = false;  // At its target's present replica.
    bool skipped = false;
    bool source_lost = false;
  };

  bool HasSentEverything(std::size_t stage) const;
  void SetPhase(std::size_t stage, Phase phase);
  void Unbind(std::size_t stage);
  void MarkReached(std::size_t edge);
  void Skip(std::size_t edge);
  void MarkArrived(std::size_t edge);
  void MarkFinished(std::size_t stage);
  void EndIfWhole();
  void End(const std::optional<Failure>& failure);

  const Graph graph_;
  Actions& actions_;
  std::vector<Stage> stages_;
  std::vector<Edge> edges_;
  bool ended_ = false;
};

}  // namespace tensorferry::pipeline::flow
