#include "pipeline/worker/worker.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"
#include "endpoint/service_access.h"
#include "metrics/families.h"

namespace tensorferry::pipeline {
namespace {

constexpr Duration kIdleTick = std::chrono::milliseconds(500);
// With thousands of jobs the sweeps come less often, so that they take a small share of the time.
constexpr Duration kSweepTimeForEachJob = std::chrono::microseconds(100);
constexpr Duration kCleanUpTime = std::chrono::seconds(1);
constexpr Duration kCloseTimeout = std::chrono::seconds(2);

void RecordActivity(metrics::Recorder& recorder, const internal::StageActivity& activity,
                    std::size_t messages, std::size_t held) {
  const auto set = [&](const metrics::Family& family, auto value) {
    recorder.Set(family, {activity.stage}, static_cast<double>(value));
  };
  set(metrics::kStageQueued, messages);
  set(metrics::kStageActive, held);
  set(metrics::kStageQueuedRequests, activity.queued);
  set(metrics::kStageRunning, activity.running);
  set(metrics::kStagePaused, activity.paused);
  set(metrics::kStageStuck, activity.stuck);
  set(metrics::kStageLongestCall, base::Seconds(activity.longest_call));
}

}  // namespace

Worker::TableLock::TableLock(Worker& worker) : worker_(worker) { worker.mutex_.lock(); }

Worker::TableLock::~TableLock() TF_NO_THREAD_SAFETY_ANALYSIS {
  const auto jobs = worker_.table_.TakeGarbage();
  const auto states = std::exchange(worker_.ended_states_, {});
  const bool has_work = worker_.table_.has_work();
  worker_.mutex_.unlock();
  if (has_work) worker_.work_.notify_one();
}

Worker::Worker(const Launch& launch)
    : stage_(launch.stage),
      replica_(launch.replica),
      service_(std::make_shared<Service>(launch.name, launch.config,
                                         launch.spec.gateway.request_timeout)),
      table_(places()) {
  service_->recorder().Add(metrics::kStageRequests, {stage_.name, "OK"}, 0);
  thread_ = base::StartThread("tf-stage", [this] {
    service_->Serve(
        [this](const pb::Envelope& envelope, const Message& message) { Handle(envelope, message); },
        [this](const std::string& request, const Failure& failure) { OnDamage(request, failure); },
        [this] { return Tick(); });
  });
}

Worker::~Worker() { Close(); }

void Worker::SetReady(JobTable::Hooks hooks) {
  const base::MutexLock lock(mutex_);
  table_.set_hooks(hooks);
  if (state_ != pb::STATE_LOADING) return;
  SetState(is_healthy_ ? pb::STATE_READY : pb::STATE_UNHEALTHY);
  if (is_healthy_) base::Log(LogLevel::kInfo, "stage {} is ready", base::Quote(stage_.name));
}

void Worker::SetHealthy(bool healthy) {
  const base::MutexLock lock(mutex_);
  if (std::exchange(is_healthy_, healthy) == healthy) return;
  base::Log(healthy ? LogLevel::kInfo : LogLevel::kWarning, "stage {} is {}",
            base::Quote(stage_.name),
            healthy ? "ready" : "not ready: its handler says that it is unhealthy");
  if (state_ == pb::STATE_READY || state_ == pb::STATE_UNHEALTHY)
    SetState(healthy ? pb::STATE_READY : pb::STATE_UNHEALTHY);
}

void Worker::Drain() {
  const base::MutexLock lock(mutex_);
  if (state_ == pb::STATE_DRAINING) return;
  drain_deadline_ = base::After(base::Clock::now(), stage_.drain_timeout);
  SetState(pb::STATE_DRAINING);
  base::Log(LogLevel::kInfo, "draining, for up to {}", base::FormatDuration(stage_.drain_timeout));
}

void Worker::SetState(pb::State state) {
  state_ = state;
  service_->SetReady(state == pb::STATE_READY);
  for (auto& [instance, gateway] : gateways_) SendStatus(gateway, false);
}

void Worker::SendStatus(KnownGateway& gateway, bool always) {
  std::uint32_t other_load = abandoned_calls_ + table_.unused_places();
  for (const auto& [instance, other] : gateways_) other_load += &other == &gateway ? 0 : other.load;
  pb::Envelope envelope;
  pb::Status& status = *envelope.mutable_status();
  status.set_address(gateway.address);
  status.set_stage(stage_.name);
  status.set_state(state_);
  status.set_node(service_->node());
  status.set_concurrency(places());
  status.set_other_load(other_load);
  status.set_paused_requests(gateway.paused);
  status.set_has_free_thread(table_.has_free_thread());
  status.set_blocked(abandoned_calls_ > 0 && abandoned_calls_ + table_.unused_places() >= places());
  status.set_definition(stage_.Digest());
  status.set_epoch(gateway.epoch);
  const std::string last = std::exchange(gateway.last_status, status.SerializeAsString());
  if (always || last != gateway.last_status) service_->SendEnvelope(gateway.peer, envelope);
}

void Worker::Handle(const pb::Envelope& envelope, const Message& message) {
  const TableLock lock(*this);
  if (envelope.has_data()) return OnData(envelope, message);
  const Peer& sender = message.sender();
  if (envelope.has_probe()) {
    KnownGateway& gateway = gateways_[sender.instance];
    gateway.peer = sender;
    gateway.epoch = service_->EpochOf(sender.instance);
    gateway.address = envelope.probe().address();
    SendStatus(gateway, true);
  } else if (envelope.has_release() && gateways_.contains(sender.instance)) {
    gateways_[sender.instance].released = true;
  } else if (envelope.has_end_sequence()) {
    EndSequence(envelope.end_sequence().sequence());
  } else if (Entry* const entry = table_.Find(envelope.request())) {
    HandleRequest(envelope, *entry);
  } else if (envelope.has_cancel()) {
    service_->endpoint().Cancel(envelope.request());
  }
}

void Worker::HandleRequest(const pb::Envelope& envelope, Entry& entry) {
  Job& job = *entry.job;
  if (envelope.has_recall()) {
    const pb::Step& step = envelope.recall();
    if (step.position() == job.step().position() && step.attempt() >= job.step().attempt())
      table_.Recall(entry);
    return;
  }
  if (envelope.has_start() && envelope.start().attempt() == job.step().attempt()) {
    table_.OnStart(entry, envelope.start().claim());
  } else if (envelope.has_direct()) {
    if (EdgeSender* const edge = job.outputs().Find(envelope.direct().step().edge()))
      edge->Direct(envelope.direct());
  } else if (envelope.has_credit()) {
    job.Grant(envelope.credit());
  } else if (envelope.has_cancel()) {
    job.Cancel(FailureCode(envelope.cancel().code()));
    CancelInEndpoint(entry);
  }
  table_.Update(entry);
}

void Worker::OnData(const pb::Envelope& envelope, const Message& message) {
  const pb::Data& data = envelope.data();
  const std::string& id = envelope.request();
  const std::uint32_t attempt = data.step().attempt();
  if (Entry* const earlier = table_.Find(id); earlier && earlier->job->step().attempt() < attempt)
    table_.Recall(*earlier);
  Entry* entry = table_.Find(id);
  // The rest of a request that has been recalled is dropped. So is that of one whose first message
  // was lost, which its sender reports.
  if (entry != nullptr ? entry->job->step().attempt() != attempt : data.serial() != 0) return;
  try {
    if (entry == nullptr) entry = &table_.Add(MakeJob(envelope), data.may_start());
  } catch (const Failure& failure) {
    const pb::Party& gateway = data.route().gateway();
    pb::Envelope unstarted = EnvelopeFor(id);
    *unstarted.mutable_queued() = data.step();
    service_->SendEnvelope(ToPeer(gateway), unstarted);
    return ReportFailure(*service_, gateway, id, stage_.name,
                         DescribeRequest(data.route().client_id(), ""), data.step(), failure);
  }
  entry->job->Receive(data, message);
  table_.Update(*entry);
}

void Worker::OnDamage(const std::string& request, const Failure& failure) {
  const TableLock lock(*this);
  Entry* const entry = table_.Find(request);
  // Without its first message, its gateway is unknown. The endpoint's cancel finds the way back.
  if (entry == nullptr) return service_->endpoint().Cancel(request);
  entry->job->Fail(failure);
  table_.Update(*entry);
}

std::shared_ptr<Job> Worker::MakeJob(const pb::Envelope& envelope) {
  if (stopped_ || state_ == pb::STATE_LOADING || state_ == pb::STATE_STUCK)
    throw Failure(Code::kUnavailable, "this replica takes no requests now");
  auto job = std::make_shared<Job>(service_, stage_.name, envelope.request(), envelope.data());
  job->replica = replica_;
  job->is_in_batches = stage_.batch_size != 0;
  const pb::Route& route = job->route();
  if (route.sequence() == 0) return job;
  if (route.stages(static_cast<int>(job->step().position())).starts_sequence())
    sequences_.try_emplace(route.sequence(), Sequence{route.gateway().instance(), job->state});
  const auto found = sequences_.find(route.sequence());
  if (found == sequences_.end())
    throw Failure(Code::kUnavailable, "this replica has lost the state of the request's sequence");
  job->state = found->second.state;
  return job;
}

void Worker::EndSequence(std::uint64_t sequence) {
  if (auto node = sequences_.extract(sequence))
    ended_states_.push_back(std::move(node.mapped().state));
}

// The endpoint's cancel ends any send that is waiting, and drops the request's later messages.
void Worker::CancelInEndpoint(Entry& entry) {
  if (!std::exchange(entry.cancelled_in_endpoint, true))
    service_->endpoint().Cancel(entry.job->id());
}

std::vector<Worker::Task> Worker::Next(base::Time until) {
  std::vector<Task> tasks;
  std::unique_lock gathering(gather_mutex_, std::defer_lock);
  if (stage_.batch_size > 1 && until == base::kNever) gathering.lock();
  if (stage_.batch_size > 1 && !gathering && !gathering.try_lock_until(until)) return tasks;
  std::optional<Task> task = NextTask(until);
  if (!task) return tasks;
  const bool is_batch = gathering && task->kind == Task::Kind::kMessage;
  until = base::After(base::Clock::now(), stage_.batch_wait);
  while (task) {
    tasks.push_back(std::move(*task));
    task = is_batch && tasks.size() < stage_.batch_size ? NextTask(until) : std::nullopt;
  }
  if (!gathering) return tasks;
  const TableLock lock(*this);
  tasks.front().unused_places = stage_.batch_size - tasks.size();
  table_.SetUnusedPlaces(table_.unused_places() + tasks.front().unused_places);
  return tasks;
}

std::optional<Worker::Task> Worker::NextTask(base::Time until) {
  while (true) {
    {
      base::MutexLock lock(mutex_);
      const auto can_return = [this]()
                                  TF_REQUIRES(mutex_) { return stopped_ || table_.has_work(); };
      if (!work_.wait_until(lock, until, can_return) || stopped_) return std::nullopt;
    }
    const TableLock lock(*this);
    if (!table_.has_work()) continue;
    Entry& entry = table_.BeginCall();
    Task task{.job = entry.job, .continuation = std::exchange(entry.job->continuation, {})};
    if (task.continuation.has_value()) {
      task.kind = Task::Kind::kContinue;
      return task;
    }
    entry.first_began = entry.began;
    if (entry.job->is_cancelled() && std::exchange(entry.owes_cancel, false)) {
      task.kind = Task::Kind::kCancel;
      return task;
    }
    if (std::optional<StageInputs::Item> item = entry.job->Take()) {
      entry.is_at_end = !item->message;
      task.is_first_call = !std::exchange(entry.owes_cancel, !entry.is_at_end);
      task.kind = entry.is_at_end ? Task::Kind::kEnd : Task::Kind::kMessage;
      task.message = std::move(item->message);
      if (task.message) {
        service_->recorder().Observe(metrics::kStageQueueSeconds, {stage_.name},
                                     entry.began - item->arrived);
        if (Span* const span = entry.job->span())
          span->AddChild("queue", item->arrived, entry.began);
      }
      return task;
    }
    table_.EndCall(entry);
  }
}

void Worker::Finish(Task task, const std::optional<Failure>& failure) {
  Job& job = *task.job;
  task.message.reset();
  task.continuation.reset();
  if (!job.continuation.has_value()) job.OnCancel(nullptr);
  if (failure) job.Fail(*failure);
  const TableLock lock(*this);
  Entry& entry = *table_.Find(job.id());
  if (task.is_left_out && task.is_first_call) entry.owes_cancel = false;
  entry.handler_time += base::Clock::now() - entry.began;
  if (job.span() != nullptr && !job.continuation.has_value() && task.kind != Task::Kind::kCancel)
    job.span()->AddChild(entry.is_at_end ? "end" : "handler", entry.first_began);
  if (!job.continuation.has_value() && entry.is_at_end) {
    job.Finish();
  } else if (!job.continuation.has_value() && task.kind != Task::Kind::kCancel) {
    service_->recorder().Observe(metrics::kStageSeconds, {stage_.name},
                                 std::exchange(entry.handler_time, {}));
  }
  table_.EndCall(entry);
  if (task.unused_places != 0) table_.SetUnusedPlaces(table_.unused_places() - task.unused_places);
  if (table_.running() == 0 && stopped_) stop_progress_.notify_all();
}

void Worker::Check(Entry& entry, const std::set<std::uint64_t>& live, base::Time now) {
  Job& job = *entry.job;
  if (entry.place == JobTable::Place::kRunning && now - job.progress() > stage_.call_timeout &&
      !std::exchange(entry.is_stuck, true)) {
    const std::string what = fmt::format("a call has made no progress for {} (call_timeout)",
                                         base::FormatDuration(stage_.call_timeout));
    base::Log(LogLevel::kError, "{}: {}, so /healthz fails until it returns",
              DescribeRequest(job.route().client_id(), job.route().traceparent()), what);
    job.Fail({Code::kDeadlineExceeded, what});
  }
  if (now >= drain_deadline_) {
    job.Fail({Code::kUnavailable, "the worker is stopping, and its drain_timeout has passed"});
  } else if (!entry.cancelled_in_endpoint && service_->IsCancelled(job.id())) {
    job.Cancel();
    entry.cancelled_in_endpoint = true;
  } else if (!live.contains(job.gateway().instance()) || now >= job.deadline()) {
    job.Fail({Code::kUnavailable, "the worker has lost touch with the gateway"});
    CancelInEndpoint(entry);
  } else if (state_ == pb::STATE_STUCK) {
    job.Fail({Code::kUnavailable, "every thread of this replica is stuck in a call"});
  }
}

void Worker::Sweep(const std::set<std::uint64_t>& live, base::Time now) {
  std::vector<std::uint64_t> orphans;
  for (const auto& [id, sequence] : sequences_) {
    if (!live.contains(sequence.gateway)) orphans.push_back(id);
  }
  for (const std::uint64_t id : orphans) EndSequence(id);
  for (auto next = table_.entries().begin(); next != table_.entries().end();) {
    Entry& entry = (next++)->second;
    // The request may be running at another replica by now, so this one only lets go of it.
    if (!entry.has_started && !live.contains(entry.job->gateway().instance())) {
      table_.Recall(entry);
      continue;
    }
    Check(entry, live, now);
    JobTable::Remind(entry, now);
    if (entry.job->outcome()) table_.Update(entry);
  }
}

void Worker::Publish(base::Time now) {
  using Place = JobTable::Place;
  internal::StageActivity activity{.stage = stage_.name};
  std::size_t messages = 0;
  std::size_t held = 0;
  abandoned_calls_ = 0;
  for (auto& [instance, gateway] : gateways_) gateway.load = gateway.paused = 0;
  for (const auto& [id, entry] : table_.entries()) {
    const std::optional<Code> outcome = entry.job->outcome();
    const bool is_running = entry.place == Place::kRunning;
    const bool is_paused = entry.place == Place::kPaused;
    held += static_cast<std::size_t>(outcome != Code::kOk);
    messages += entry.job->backlog().messages;
    activity.stuck += static_cast<std::uint32_t>(entry.is_stuck);
    if (is_running)
      activity.longest_call =
          std::max<Duration>(activity.longest_call, now - entry.job->progress());
    if (entry.place != Place::kIdle)
      ++(is_running ? activity.running : (is_paused ? activity.paused : activity.queued));
    const auto gateway = gateways_.find(entry.job->gateway().instance());
    if (outcome) {
      abandoned_calls_ += is_running ? 1 : 0;
    } else if (gateway != gateways_.end()) {
      ++(is_paused ? gateway->second.paused : gateway->second.load);
    }
  }
  RecordActivity(service_->recorder(), activity, messages, held);
  service_->SetHealthy(activity.stuck == 0);
  const bool takes_requests = state_ != pb::STATE_LOADING && state_ != pb::STATE_DRAINING;
  pb::State state = is_healthy_ ? pb::STATE_READY : pb::STATE_UNHEALTHY;
  if (activity.stuck > 0 && activity.stuck + table_.unused_places() >= places())
    state = pb::STATE_STUCK;
  SetState(takes_requests ? state : state_);
  internal::ReportActivity(service_->endpoint(), std::move(activity));
}

std::optional<Duration> Worker::Tick() {
  const Service::Liveness peers = service_->CheckPeers();
  const base::Time now = base::Clock::now();
  const TableLock lock(*this);
  std::erase_if(gateways_,
                [&](const auto& gateway) { return !peers.live.contains(gateway.first); });
  for (auto& [instance, gateway] : gateways_) gateway.epoch = service_->EpochOf(instance);
  table_.ExpireClaims(now);
  if (peers.any_lost || now >= next_sweep_ || now >= drain_deadline_) {
    Sweep(peers.live, now);
    Publish(now);
    next_sweep_ = now + kSweepTimeForEachJob * table_.entries().size();
  }

  const bool is_empty = table_.entries().empty();
  const bool released =
      std::ranges::all_of(gateways_, [](const auto& gateway) { return gateway.second.released; });
  // The requests that have just been cut short get a moment for their hooks and clean-up.
  const bool cleans_up =
      (table_.has_work() || table_.running() > 0) && now - kCleanUpTime < drain_deadline_;
  if ((now >= drain_deadline_ && !cleans_up) ||
      (state_ == pb::STATE_DRAINING && released && is_empty)) {
    stopped_ = true;
    work_.notify_all();
    stop_progress_.notify_all();
    return std::nullopt;
  }
  return !is_empty || state_ == pb::STATE_DRAINING ? Service::kBusyTick : kIdleTick;
}

bool Worker::AwaitStop(Duration timeout) {
  base::MutexLock lock(mutex_);
  return stop_progress_.wait_for(lock, timeout, [this]() TF_REQUIRES(mutex_) { return stopped_; });
}

base::Time Worker::drain_deadline() {
  const base::MutexLock lock(mutex_);
  return drain_deadline_;
}

bool Worker::Close() {
  service_->Close(kCloseTimeout);
  if (thread_.joinable()) thread_.join();
  base::MutexLock lock(mutex_);
  stopped_ = true;
  stop_progress_.notify_all();
  for (const auto& [id, entry] : table_.entries()) entry.job->Cancel();
  work_.notify_all();
  if (stop_progress_.wait_for(lock, kCloseTimeout,
                              [this]() TF_REQUIRES(mutex_) { return table_.running() == 0; }))
    return true;
  base::Log(LogLevel::kError, "stopping while {} calls of the handler still run", table_.running());
  return false;
}

}  // namespace tensorferry::pipeline
