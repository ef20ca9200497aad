#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gateway/routing/affinity.h"
#include "gateway/routing/replica_set.h"
#include "pipeline/flow/flow.h"
#include "pipeline/outputs.h"
#include "pipeline/span.h"

namespace tensorferry::gateway {

using pipeline::Code;
using pipeline::Failure;
using pipeline::flow::Flow;

class Scheduler;

// One request in a pipeline: its flow, the envelopes that feed it, and its outputs. It is not
// thread-safe.
class RoutedRequest final : private Flow::Actions {
 public:
  struct Setup {
    const pipeline::PipelineSpec& pipeline;
    pipeline::EdgeSetup input;
    std::shared_ptr<Affinity> affinity;  // It may be null.
    std::uint64_t serial = 0;            // Of the gateway's requests.
    pipeline::Span* span = nullptr;
    // Called once after Next has found nothing, when that is no longer so.
    std::function<void()> on_output;
    // The same for HasInputRoom.
    std::function<void()> on_input_room;
  };

  struct Output {
    std::optional<Message> message;
    bool ended = false;
  };

  RoutedRequest(Setup setup, pipeline::Service& service, ReplicaSet& replicas,
                Scheduler& scheduler);

  const std::string& id() const { return input_.setup().request; }
  const pipeline::PipelineSpec& pipeline() const { return pipeline_; }
  Affinity* affinity() const { return affinity_.get(); }
  // Lower is served first.
  std::pair<std::uint64_t, std::uint64_t> rank() const;
  Flow& flow() { return flow_; }
  // The node that a stage's input comes from.
  const std::string& NodeBefore(std::size_t stage) const;

  // The inputs stay here until Begin.
  void Begin();
  bool has_begun() const { return has_begun_; }
  pipeline::Outputs& input() { return input_; }
  // False while a stage is far behind the inputs.
  bool HasInputRoom();
  void Handle(const pb::Envelope& envelope, const Message& message);
  // The input could not be sent.
  void OnInputLoss(const pb::Step& step, const Failure& failure);
  void Check(base::Time now);
  // The next output, or the end, or neither yet. Throws Failure after the last output of a request
  // that has failed.
  Output Next();

 private:
  void Direct(std::size_t edge, bool may_start) override;
  void Start(std::size_t stage, std::uint32_t claim) override;
  void Recall(std::size_t stage, std::uint64_t replica, std::uint32_t attempt) override;
  void OnStageChanged(std::size_t stage, const Flow::Stage& before) override;
  Failure DescribeLoss(std::size_t stage) override;
  void OnEnd(const std::optional<Failure>& failure) override;

  void HandleStep(const pb::Envelope& envelope, const Peer& sender);
  void OnData(const pb::Data& data, const Message& message);
  void OnFailure(const pb::Step& step, const Failure& failure);
  void OnReach(const pb::Reach& reach);
  // Null unless the gateway is that edge's source.
  pipeline::EdgeSender* SenderOf(std::uint32_t edge);
  void Tell(std::uint64_t replica, const pb::Envelope& envelope);
  void Wake();

  const pipeline::PipelineSpec& pipeline_;
  const std::shared_ptr<Affinity> affinity_;
  const std::uint64_t serial_;
  pipeline::Span* const span_;
  const std::function<void()> on_output_;
  const std::function<void()> on_input_room_;
  pipeline::Service& service_;
  ReplicaSet& replicas_;
  Scheduler& scheduler_;

  Flow flow_;
  std::vector<pb::Party> parties_;  // Each stage's latest replica.
  bool has_begun_ = false;
  std::vector<pb::Reach> early_reaches_;
  pipeline::Outputs input_;
  std::map<std::uint32_t, pipeline::EdgeSender> skipped_;    // The gateway ends these edges.
  std::map<std::uint32_t, pipeline::EdgeReceiver> replies_;  // By edge.
  std::deque<std::pair<std::uint32_t, Message>> outputs_;    // Each with its edge.
  bool is_awaited_ = false;
  bool is_room_awaited_ = false;
  std::optional<Failure> failure_;
  base::Time fail_at_ = base::kNever;
};

}  // namespace tensorferry::gateway
