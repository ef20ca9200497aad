#include "gateway/routing/dispatcher.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/random.h"
#include "base/thread.h"

namespace tensorferry::gateway {
namespace {

constexpr Duration kIdleTick = std::chrono::milliseconds(400);
// With thousands of requests the checks come less often, so that they take a small share of the
// time.
constexpr Duration kCheckTimeForEachRequest = std::chrono::microseconds(100);
constexpr Duration kCloseTimeout = std::chrono::seconds(2);
// The endpoint's request id begins with up to this much of the client's.
constexpr std::size_t kShownIdBytes = 128;

void AddGraph(const pipeline::PipelineSpec& pipeline, pb::Route& route) {
  for (std::size_t i = 0; i < pipeline.stages.size(); ++i) {
    pb::Route::Stage& stage = *route.add_stages();
    stage.set_name(pipeline.stages[i]);
    stage.set_join(pipeline.intakes[i].join);
    stage.mutable_when()->Add(pipeline.intakes[i].when.begin(), pipeline.intakes[i].when.end());
  }
  for (const auto [from, to] : pipeline.graph.edges) {
    pb::Route::Edge& edge = *route.add_edges();
    edge.set_from(std::min(from, pipeline.stages.size()));
    edge.set_to(std::min(to, pipeline.stages.size()));
  }
}

}  // namespace

Dispatcher::Dispatcher(const pipeline::Spec& spec, pipeline::Service& service,
                       std::function<void(const pb::Spans&)> on_spans)
    : service_(service),
      on_spans_(std::move(on_spans)),
      self_(pipeline::ToParty(service.self())),
      first_id_(base::RandomId()),
      replicas_(spec, service),
      scheduler_(replicas_, service) {
  thread_ = base::StartThread("tf-dispatch", [this] {
    service_.Serve(
        [this](const pb::Envelope& envelope, const Message& message) { Handle(envelope, message); },
        [this](const std::string& request, const Failure& failure) { OnDamage(request, failure); },
        [this] { return Tick(); }, [this] { WakeReaders(); });
  });
}

void Dispatcher::Close() {
  if (!thread_.joinable()) return;
  service_.Close(kCloseTimeout);
  thread_.join();
}

bool Dispatcher::IsReady(const pipeline::PipelineSpec& pipeline) const {
  const base::MutexLock lock(mutex_);
  return replicas_.FirstUnreadyStage(pipeline, ReplicaSet::Stages::kAll) == nullptr;
}

RoutedRequest& Dispatcher::Submit(Submission submission) {
  pb::Route& route = submission.route;
  AddGraph(submission.pipeline, route);
  *route.mutable_gateway() = self_;
  const base::MutexLock lock(mutex_);
  for (pb::Route::Stage& stage : *route.mutable_stages())
    stage.set_starts_sequence(submission.sequence &&
                              !submission.sequence->replicas.contains(stage.name()));
  // Clients may repeat an id, and endpoints remember the ids that were cancelled.
  const std::string id =
      fmt::format("{}#{:x}", route.client_id().substr(0, kShownIdBytes), first_id_ + ++serial_);
  const auto on_loss = [this, id](const pb::Step& step, const Failure& failure) {
    const base::MutexLock losses_lock(losses_mutex_);
    losses_.push_back({id, step, failure});
  };
  const bool has_session = !submission.sequence && !submission.session.empty();
  RoutedRequest::Setup setup{
      .pipeline = submission.pipeline,
      .input = {id, std::move(route), submission.deadline, on_loss},
      .affinity = has_session ? sessions_.Use(submission.session) : submission.sequence,
      .serial = serial_,
      .span = submission.span,
      .on_output = Deferred(std::move(submission.on_output)),
      .on_input_room = Deferred(std::move(submission.on_input_room))};
  RoutedRequest& request =
      requests_.try_emplace(id, std::move(setup), service_, replicas_, scheduler_).first->second;
  scheduler_.Add(request);
  return request;
}

bool Dispatcher::AddInput(RoutedRequest& request,
                          const std::optional<internal::HeldTensors>& tensors,
                          const std::string& meta, bool is_last) {
  base::MutexLock lock(mutex_);
  if (request.flow().ended()) return false;
  if (tensors) request.input().Send(*tensors, meta);
  if (is_last) request.input().End();
  scheduler_.Run();
  const bool has_room = !is_last && request.HasInputRoom();
  const bool has_ended = request.flow().ended();
  lock.unlock();
  if (has_ended) WakeReaders();
  return has_room;
}

std::function<void()> Dispatcher::Deferred(std::function<void()> wake) {
  return [this, wake = std::move(wake)] {
    mutex_.AssertHeld();
    due_wakes_.push_back(wake);
  };
}

RoutedRequest::Output Dispatcher::Next(RoutedRequest& request) {
  const base::MutexLock lock(mutex_);
  return request.Next();
}

void Dispatcher::Remove(RoutedRequest& request, Code code) {
  const base::MutexLock lock(mutex_);
  request.flow().Fail({code, "the call has ended"});
  requests_.erase(requests_.find(request.id()));
  scheduler_.Run();
}

std::shared_ptr<Affinity> Dispatcher::OpenSequence() {
  const base::MutexLock lock(mutex_);
  return *sequences_.insert(std::make_shared<Affinity>(Affinity{base::RandomId(), true, {}})).first;
}

void Dispatcher::CloseSequence(const std::shared_ptr<Affinity>& sequence) {
  const base::MutexLock lock(mutex_);
  pb::Envelope envelope;
  envelope.mutable_end_sequence()->set_sequence(sequence->id);
  for (const auto& [stage, instance] : sequence->replicas) {
    if (const ReplicaSet::Replica* const replica = replicas_.Find(instance))
      service_.SendEnvelope(pipeline::ToPeer(replica->party), envelope);
  }
  sequences_.erase(sequence);
}

void Dispatcher::Handle(const pb::Envelope& envelope, const Message& message) {
  if (envelope.has_spans()) return on_spans_(envelope.spans());
  const base::MutexLock lock(mutex_);
  const auto found = requests_.find(envelope.request());
  if (envelope.has_status()) {
    replicas_.OnStatus(message.sender(), envelope.status());
    scheduler_.OnReplicaChanged(envelope.status().stage());
  } else if (found != requests_.end() && !found->second.flow().ended()) {
    found->second.Handle(envelope, message);
  } else if (envelope.has_failure() || envelope.has_claim() || envelope.has_waiting() ||
             envelope.has_reach()) {
    // These wait for an answer.
    pb::Envelope answer = pipeline::EnvelopeFor(envelope.request());
    answer.mutable_cancel()->set_code(static_cast<std::uint32_t>(Code::kCancelled));
    service_.SendEnvelope(message.sender(), answer);
  }
  scheduler_.Run();
}

void Dispatcher::OnDamage(const std::string& request, const Failure& failure) {
  const base::MutexLock lock(mutex_);
  if (const auto found = requests_.find(request); found != requests_.end())
    found->second.flow().Fail(failure);
  scheduler_.Run();
}

void Dispatcher::WakeReaders() {
  base::MutexLock lock(mutex_);
  const std::vector<std::function<void()>> wakes = std::exchange(due_wakes_, {});
  lock.unlock();
  for (const auto& wake : wakes) wake();
}

void Dispatcher::HandleInputLosses() {
  base::MutexLock lock(losses_mutex_);
  const std::vector<InputLoss> losses = std::exchange(losses_, {});
  lock.unlock();
  for (const InputLoss& loss : losses) {
    if (const auto found = requests_.find(loss.request); found != requests_.end())
      found->second.OnInputLoss(loss.step, loss.failure);
  }
}

bool Dispatcher::Needs(const ReplicaSet::Replica& replica) {
  const std::string& stage = replica.status.stage();
  for (const auto& sequence : sequences_) {
    const auto found = sequence->replicas.find(stage);
    if (found != sequence->replicas.end() && found->second == replica.instance()) return true;
  }
  // When the whole stage drains, it still serves the requests that are on their way to it.
  const bool is_last_resort = replicas_.CountReady(stage) == 0;
  for (auto& [id, request] : requests_) {
    const Flow& flow = request.flow();
    if (flow.Needs(replica.instance())) return true;
    const std::vector<std::string>& stages = request.pipeline().stages;
    const std::size_t index = std::ranges::find(stages, stage) - stages.begin();
    if (is_last_resort && request.has_begun() && index < stages.size() &&
        flow.stage(index).phase <= Flow::Phase::kUnbound) {
      return true;
    }
  }
  return false;
}

Duration Dispatcher::Tick() {
  const base::MutexLock lock(mutex_);
  const base::Time now = base::Clock::now();
  for (const pb::Party& lost : replicas_.ForgetLost(service_.CheckPeers().live)) {
    for (auto& [id, request] : requests_) request.flow().OnLost(lost.instance());
  }
  HandleInputLosses();
  if (now >= next_check_) {
    for (auto& [id, request] : requests_) request.Check(now);
    next_check_ = now + kCheckTimeForEachRequest * requests_.size();
  }
  scheduler_.Tick(now);
  scheduler_.Run();
  replicas_.Tick([this](const ReplicaSet::Replica& replica)
                     TF_REQUIRES(mutex_) { return Needs(replica); });
  return requests_.empty() ? kIdleTick : pipeline::Service::kBusyTick;
}

}  // namespace tensorferry::gateway
