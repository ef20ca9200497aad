#include "gateway/routing/routed_request.h"

#include <fmt/core.h>

#include "base/text.h"
#include "gateway/routing/scheduler.h"

namespace tensorferry::gateway {
namespace {

using pipeline::EnvelopeFor;
using pipeline::StepOf;
using pipeline::flow::Graph;

constexpr Duration kWaitForCause = std::chrono::milliseconds(250);

}  // namespace

RoutedRequest::RoutedRequest(Setup setup, pipeline::Service& service, ReplicaSet& replicas,
                             Scheduler& scheduler)
    : pipeline_(setup.pipeline),
      affinity_(std::move(setup.affinity)),
      serial_(setup.serial),
      span_(setup.span),
      on_output_(std::move(setup.on_output)),
      on_input_room_(std::move(setup.on_input_room)),
      service_(service),
      replicas_(replicas),
      scheduler_(scheduler),
      flow_(pipeline_.graph, *this),
      parties_(pipeline_.stages.size()),
      input_(service, std::move(setup.input), pipeline_.stages.size(),
             [this](const pb::Reach& reach) { OnReach(reach); }) {
  for (std::size_t edge = 0; edge < pipeline_.graph.edges.size(); ++edge) {
    if (const auto [from, to] = pipeline_.graph.edges[edge]; to == Graph::kClient)
      replies_.try_emplace(edge, pipeline_.stages[from], pipeline::kClientWindow);
  }
}

// The priority 0 wraps round to the last.
std::pair<std::uint64_t, std::uint64_t> RoutedRequest::rank() const {
  return {input_.setup().route.priority() - 1, serial_};
}

const std::string& RoutedRequest::NodeBefore(std::size_t stage) const {
  for (const auto [from, to] : pipeline_.graph.edges) {
    if (to != stage || from == Graph::kClient) continue;
    if (const auto* before = replicas_.Find(flow_.stage(from).replica))
      return before->status.node();
  }
  return service_.node();
}

void RoutedRequest::Begin() {
  has_begun_ = true;
  for (const pb::Reach& reach : std::exchange(early_reaches_, {})) OnReach(reach);
}

void RoutedRequest::OnReach(const pb::Reach& reach) {
  if (!has_begun_) return early_reaches_.push_back(reach);
  reach.skips() ? flow_.OnSkip(reach.edge()) : flow_.OnReach(reach.edge());
}

pipeline::EdgeSender* RoutedRequest::SenderOf(std::uint32_t edge) {
  const auto found = skipped_.find(edge);
  return found == skipped_.end() ? input_.Find(edge) : &found->second;
}

bool RoutedRequest::HasInputRoom() {
  is_room_awaited_ = input_.is_blocked();
  return !is_room_awaited_;
}

void RoutedRequest::Handle(const pb::Envelope& envelope, const Message& message) {
  if (flow_.ended()) return;
  if (envelope.has_data()) {
    OnData(envelope.data(), message);
  } else if (envelope.has_credit()) {
    if (auto* const edge = SenderOf(envelope.credit().edge()))
      edge->Grant(envelope.credit().bytes());
    if (std::exchange(is_room_awaited_, false) && HasInputRoom()) on_input_room_();
  } else if (envelope.has_reach()) {
    OnReach(envelope.reach());
  } else if (const pb::Failure& failure = envelope.failure(); envelope.has_failure()) {
    const pb::Step& step = failure.step();
    OnFailure(step, {pipeline::FailureCode(failure.code()), failure.text()});
    // Its recall may have overtaken its first message.
    if (step.position() < parties_.size() && !flow_.IsCurrent(step.position(), step.attempt()))
      Recall(step.position(), message.sender().instance, step.attempt());
  } else {
    HandleStep(envelope, message.sender());
  }
}

void RoutedRequest::HandleStep(const pb::Envelope& envelope, const Peer& sender) {
  ReplicaSet::Replica* const replica = replicas_.Find(sender.instance);
  if (replica != nullptr && (envelope.has_queued() || envelope.has_claim()))
    replica->was_full = envelope.has_queued();
  if (const pb::Step& step = envelope.queued(); envelope.has_queued()) {
    flow_.OnQueued(step.position(), step.attempt());
  }
  if (const pb::Step& step = envelope.claim(); envelope.has_claim())
    flow_.OnClaim(step.position(), sender.instance, step.attempt(), step.claim());
  // A join whose recall has overtaken one of its messages would wait for the others in vain.
  if (const pb::Step& step = envelope.waiting();
      envelope.has_waiting() && !flow_.IsCurrent(step.position(), step.attempt()))
    Recall(step.position(), sender.instance, step.attempt());
  if (const pb::Step& step = envelope.arrived(); envelope.has_arrived())
    flow_.OnArrived(step.edge(), step.attempt());
  if (const pb::Step& step = envelope.finished(); envelope.has_finished())
    flow_.OnFinished(step.position(), step.attempt());
}

void RoutedRequest::OnData(const pb::Data& data, const Message& message) {
  if (failure_) return;
  const std::uint32_t edge = data.step().edge();
  try {
    std::optional<Message> output = replies_.at(edge).Accept(data, message);
    if (!output) return flow_.OnArrived(edge, 0);
    if (span_ != nullptr) span_->AddTransfer(data, message, replies_.at(edge).source());
    outputs_.emplace_back(edge, std::move(*output));
    Wake();
  } catch (const Failure& failure) {
    OnFailure(data.step(), failure);
  }
}

void RoutedRequest::OnInputLoss(const pb::Step& step, const Failure& failure) {
  OnFailure(step, {failure.code(),
                   fmt::format("cannot send to stage {}: {}",
                               base::Quote(pipeline_.stages.at(step.position())), failure.what())});
}

// A receiver that reports lost data has seen only a gap. Its sender knows the cause, so wait a
// moment for the sender to report.
void RoutedRequest::OnFailure(const pb::Step& step, const Failure& failure) {
  const bool is_stage = step.position() < pipeline_.stages.size();
  const std::size_t stage = is_stage ? step.position() : Graph::kClient;
  if (failure.code() != Code::kDataLoss) return flow_.OnFailure(stage, step.attempt(), failure);
  if (failure_ || !flow_.IsCurrent(stage, step.attempt())) return;
  failure_ = failure;
  fail_at_ = base::Clock::now() + kWaitForCause;
}

void RoutedRequest::Check(base::Time now) {
  if (flow_.ended()) return;
  if (failure_ && now >= fail_at_) flow_.Fail(Failure(*failure_));
  if (service_.IsCancelled(id()))
    flow_.Fail(
        {Code::kUnavailable, "a worker lost touch with the gateway, and gave the request up"});
}

RoutedRequest::Output RoutedRequest::Next() {
  if (outputs_.empty()) {
    if (flow_.ended() && failure_) throw Failure(*failure_);
    is_awaited_ = true;
    return {.ended = flow_.ended()};
  }
  auto [edge, message] = std::move(outputs_.front());
  outputs_.pop_front();
  pipeline::EdgeReceiver& reply = replies_.at(edge);
  if (const std::uint64_t credit = reply.Read(message); credit != 0 && !flow_.ended())
    service_.SendEnvelope(reply.sender(), pipeline::CreditFor(id(), edge, credit));
  return {.message = std::move(message)};
}

void RoutedRequest::Wake() {
  if (std::exchange(is_awaited_, false)) on_output_();
}

// One that has been given up may only be cut off, so it is told too, with little patience.
void RoutedRequest::Tell(std::uint64_t replica, const pb::Envelope& envelope) {
  const auto party = std::ranges::find(parties_, replica, &pb::Party::instance);
  if (const auto* known = replicas_.Find(replica)) {
    service_.SendEnvelope(pipeline::ToPeer(known->party), envelope);
  } else if (replica != 0 && party != parties_.end()) {
    service_.SendEnvelope(pipeline::ToPeer(*party), envelope, [](const std::optional<Error>&) {});
  }
}

void RoutedRequest::Direct(std::size_t edge, bool may_start) {
  const auto [from, to] = flow_.graph().edges[edge];
  pb::Envelope envelope = EnvelopeFor(id());
  pb::Direct& direct = *envelope.mutable_direct();
  *direct.mutable_step() = StepOf(to, flow_.stage(to).attempt, edge);
  *direct.mutable_replica() = parties_[to];
  direct.set_may_start(may_start);
  if (flow_.is_skipped(edge)) {
    const auto [entry, is_new] = skipped_.try_emplace(edge, service_, input_.setup(), edge);
    if (is_new) entry->second.End();
  }
  pipeline::EdgeSender* const own = SenderOf(edge);
  own != nullptr ? own->Direct(direct) : Tell(flow_.stage(from).replica, envelope);
}

void RoutedRequest::Start(std::size_t stage, std::uint32_t claim) {
  pb::Envelope envelope = EnvelopeFor(id());
  *envelope.mutable_start() = StepOf(stage, flow_.stage(stage).attempt);
  envelope.mutable_start()->set_claim(claim);
  Tell(flow_.stage(stage).replica, envelope);
}

void RoutedRequest::Recall(std::size_t stage, std::uint64_t replica, std::uint32_t attempt) {
  pb::Envelope envelope = EnvelopeFor(id());
  *envelope.mutable_recall() = StepOf(stage, attempt);
  Tell(replica, envelope);
}

void RoutedRequest::OnStageChanged(std::size_t stage, const Flow::Stage& before) {
  if (const std::uint64_t replica = flow_.stage(stage).replica; replica != before.replica) {
    if (const auto* known = replicas_.Find(replica)) parties_[stage] = known->party;
  }
  scheduler_.OnStageChanged(*this, stage, before);
}

Failure RoutedRequest::DescribeLoss(std::size_t stage) {
  return {
      Code::kUnavailable,
      fmt::format("stage {} ({}): the worker was lost while it held the request",
                  base::Quote(pipeline_.stages[stage]), base::Printable(parties_[stage].name()))};
}

void RoutedRequest::OnEnd(const std::optional<Failure>& failure) {
  failure_ = failure;
  input_.Drop();
  Wake();
  if (!failure) return;
  pb::Envelope envelope = EnvelopeFor(id());
  envelope.mutable_cancel()->set_code(static_cast<std::uint32_t>(failure->code()));
  for (std::size_t stage = 0; stage < parties_.size(); ++stage)
    Tell(flow_.stage(stage).replica, envelope);
  try {
    service_.endpoint().Cancel(id());
  } catch (const Closed&) {
    // Workers cancel the requests of a gateway that has closed.
  }
}

}  // namespace tensorferry::gateway
