#include "pipeline/worker/worker.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"
#include "metrics/families.h"

namespace tensorferry::pipeline {
namespace {

constexpr Duration kIdleTick = std::chrono::milliseconds(500);
constexpr Duration kCloseTimeout = std::chrono::seconds(2);

}  // namespace

Worker::Worker(const Launch& launch)
    : stage_(launch.stage), service_(std::make_shared<Service>(launch.name, launch.config)) {
  service_->recorder().Add(metrics::kStageRequests, {stage_.name, "OK"}, 0);
  thread_ = base::StartThread("tf-stage", [this] {
    service_->Serve(
        [this](const pb::Envelope& envelope, const Message& message) { Handle(envelope, message); },
        [this] { return Tick(); });
  });
}

Worker::~Worker() { Close(); }

void Worker::SetReady() {
  const base::MutexLock lock(mutex_);
  if (state_ != pb::STATE_LOADING) return;
  SetState(pb::STATE_READY);
  base::Log(LogLevel::kInfo, "stage {} is ready", base::Quote(stage_.name));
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
  for (const auto& [instance, gateway] : gateways_) SendStatus(gateway);
}

void Worker::SendStatus(const KnownGateway& gateway) {
  pb::Envelope envelope;
  pb::Status& status = *envelope.mutable_status();
  status.set_address(gateway.address);
  status.set_stage(stage_.name);
  status.set_state(state_);
  status.set_node(service_->node());
  status.set_concurrency(stage_.concurrency);
  status.set_other_requests(std::ranges::count_if(entries_, [&](const auto& entry) {
    return entry.second.job->gateway().instance() != gateway.peer.instance;
  }));
  service_->SendEnvelope(gateway.peer, envelope);
}

void Worker::Handle(const pb::Envelope& envelope, const Message& message) {
  if (envelope.has_data()) return OnData(envelope, message);
  std::any ended_state;  // Destroyed after the lock is released.
  const base::MutexLock lock(mutex_);
  const Peer& sender = message.sender();
  const auto found = entries_.find(envelope.request());
  if (envelope.has_probe()) {
    KnownGateway& gateway = gateways_[sender.instance];
    gateway.peer = sender;
    gateway.address = envelope.probe().address();
    SendStatus(gateway);
  } else if (envelope.has_release() && gateways_.contains(sender.instance)) {
    gateways_[sender.instance].released = true;
  } else if (envelope.has_credit() && found != entries_.end()) {
    found->second.job->Grant(envelope.credit().bytes());
  } else if (envelope.has_cancel() && found == entries_.end()) {
    service_->endpoint().Cancel(envelope.request());
  } else if (envelope.has_cancel()) {
    found->second.job->Cancel();
    CancelInEndpoint(found->second);
    ended_state = Reschedule(envelope.request());
  }
}

void Worker::OnData(const pb::Envelope& envelope, const Message& message) {
  const std::string& id = envelope.request();
  std::any ended_state;  // Destroyed after the lock is released.
  const base::MutexLock lock(mutex_);
  if (!entries_.contains(id)) {
    try {
      if (stopped_ || state_ == pb::STATE_LOADING)
        throw Failure(Code::kUnavailable, "this replica takes no requests now");
      const std::shared_ptr<Job> job = Job::Start(service_, stage_.name, id, envelope.data());
      entries_[id].job = job;
    } catch (const Failure& failure) {
      return ReportFailure(*service_, envelope.data().gateway(), id, stage_.name,
                           DescribeRequest(id, ""), failure);
    }
  }
  entries_.at(id).job->Receive(envelope.data(), message);
  ended_state = Reschedule(id);
}

// The endpoint's cancel ends any send that is waiting, and drops the request's later messages.
void Worker::CancelInEndpoint(Entry& entry) {
  if (!std::exchange(entry.cancelled_in_endpoint, true))
    service_->endpoint().Cancel(entry.job->id());
}

// A failed request stays until the gateway cancels it, because cancelling it from here could drop
// earlier outputs that are still on their way.
std::any Worker::Reschedule(const std::string& id) {
  std::any state;
  const auto found = entries_.find(id);
  if (found != entries_.end() && found->second.job->outcome() &&
      std::erase(ready_, found->second.job) > 0) {
    found->second.scheduled = false;
  }
  if (found != entries_.end() && !found->second.scheduled) {
    Entry& entry = found->second;
    const Job::Backlog backlog = entry.job->backlog();
    if (const std::optional<Code> outcome = entry.job->outcome()) {
      state = std::exchange(entry.job->state, {});
      if (entry.cancelled_in_endpoint || outcome == Code::kOk) entries_.erase(found);
    } else if (backlog.items > 0) {
      entry.scheduled = true;
      // An end is quick, and its client is waiting for it.
      ready_.insert(backlog.only_the_end ? ready_.begin() : ready_.end(), entry.job);
      work_.notify_one();
    }
  }
  return state;
}

std::optional<Worker::Task> Worker::Next(base::Time until) {
  while (true) {
    std::any ended_state;  // Destroyed after the lock is released.
    base::MutexLock lock(mutex_);
    const auto can_return = [this]() TF_REQUIRES(mutex_) { return stopped_ || !ready_.empty(); };
    if (!work_.wait_until(lock, until, can_return) || stopped_) return std::nullopt;
    const std::shared_ptr<Job> job = std::move(ready_.front());
    ready_.pop_front();
    if (std::optional<Job::Item> item = job->Take()) {
      const base::Time now = base::Clock::now();
      ++running_;
      if (item->message)
        service_->recorder().Observe(metrics::kStageQueueSeconds, {stage_.name},
                                     now - item->arrived);
      const bool is_end = !item->message;
      return Task{job, std::move(item->message), is_end, now};
    }
    entries_.at(job->id()).scheduled = false;
    ended_state = Reschedule(job->id());
  }
}

void Worker::Finish(Task task, const std::optional<Failure>& failure) {
  const bool is_end = task.is_end;
  task.message.reset();
  if (!is_end)
    service_->recorder().Observe(metrics::kStageSeconds, {stage_.name},
                                 base::Clock::now() - task.started);
  if (failure) task.job->Fail(*failure);
  try {
    if (is_end) task.job->Finish();
  } catch (const std::exception&) {
    // The job has already failed and reported the cause.
  }
  std::any ended_state;  // Destroyed after the lock is released.
  const base::MutexLock lock(mutex_);
  if (--running_ == 0 && stopped_) stop_progress_.notify_all();
  entries_.at(task.job->id()).scheduled = false;
  ended_state = Reschedule(task.job->id());
}

std::optional<Duration> Worker::Tick() {
  const std::set<std::uint64_t> live = service_->LivePeers();
  const base::Time now = base::Clock::now();
  std::vector<std::any> ended_states;  // Destroyed after the lock is released.
  const base::MutexLock lock(mutex_);
  std::erase_if(gateways_, [&](const auto& gateway) { return !live.contains(gateway.first); });
  std::vector<std::string> ended;
  std::size_t queued = 0;
  for (auto& [id, entry] : entries_) {
    Job& job = *entry.job;
    const bool gateway_lost = !live.contains(job.gateway().instance());
    if (now >= drain_deadline_) {
      job.Fail({Code::kUnavailable, "the worker is stopping, and its drain_timeout has passed"});
    } else if (!entry.cancelled_in_endpoint && service_->IsCancelled(id)) {
      job.Cancel();
      entry.cancelled_in_endpoint = true;
      ended.push_back(id);
    } else if (gateway_lost || now >= job.deadline()) {
      job.Fail({Code::kUnavailable, "the worker has lost touch with the gateway"});
      CancelInEndpoint(entry);
      ended.push_back(id);
    }
    queued += job.backlog().items;
  }
  service_->recorder().Set(metrics::kStageQueued, {stage_.name}, static_cast<double>(queued));
  service_->recorder().Set(metrics::kStageActive, {stage_.name},
                           static_cast<double>(entries_.size()));

  const bool released =
      std::ranges::all_of(gateways_, [](const auto& gateway) { return gateway.second.released; });
  if (now >= drain_deadline_ || (state_ == pb::STATE_DRAINING && released && entries_.empty())) {
    stopped_ = true;
    work_.notify_all();
    stop_progress_.notify_all();
    return std::nullopt;
  }
  const bool busy = !entries_.empty() || state_ == pb::STATE_DRAINING;
  ended_states.reserve(ended.size());
  for (const std::string& id : ended) ended_states.push_back(Reschedule(id));
  return busy ? Service::kBusyTick : kIdleTick;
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
  for (const auto& [id, entry] : entries_) entry.job->Cancel();
  work_.notify_all();
  if (stop_progress_.wait_for(lock, kCloseTimeout,
                              [this]() TF_REQUIRES(mutex_) { return running_ == 0; }))
    return true;
  base::Log(LogLevel::kError, "stopping while {} calls of the handler still run", running_);
  return false;
}

}  // namespace tensorferry::pipeline
