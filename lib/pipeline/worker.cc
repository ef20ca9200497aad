#include "pipeline/worker.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"
#include "metrics/families.h"

namespace tensorferry::pipeline {
namespace {

constexpr Duration kIdleTick = std::chrono::milliseconds(500);
constexpr Duration kLastWords = std::chrono::seconds(2);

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
  const Lock lock(mutex_);
  if (state_ != pb::STATE_LOADING) return;
  Enter(pb::STATE_READY);
  base::Log(LogLevel::kInfo, "stage {} is ready", base::Quote(stage_.name));
}

void Worker::Drain() {
  const Lock lock(mutex_);
  if (state_ == pb::STATE_DRAINING) return;
  drain_deadline_ = base::After(base::Clock::now(), stage_.drain_timeout);
  Enter(pb::STATE_DRAINING);
  base::Log(LogLevel::kInfo, "draining, for up to {}", base::FormatDuration(stage_.drain_timeout));
}

void Worker::Enter(pb::State state) {
  state_ = state;
  service_->SetReady(state == pb::STATE_READY);
  for (const auto& [instance, caller] : callers_) SendStatus(caller);
}

void Worker::SendStatus(const Caller& caller) {
  pb::Envelope envelope;
  pb::Status& status = *envelope.mutable_status();
  status.set_address(caller.address);
  status.set_stage(stage_.name);
  status.set_state(state_);
  status.set_node(service_->node());
  status.set_concurrency(stage_.concurrency);
  status.set_other_requests(std::ranges::count_if(entries_, [&](const auto& entry) {
    return entry.second.job->gateway().instance() != caller.peer.instance;
  }));
  service_->Tell(caller.peer, envelope);
}

void Worker::Handle(const pb::Envelope& envelope, const Message& message) {
  if (envelope.has_data()) return OnData(envelope, message);
  Lock lock(mutex_);
  const Peer& sender = message.sender();
  const auto found = entries_.find(envelope.request());
  if (envelope.has_probe()) {
    Caller& caller = callers_[sender.instance];
    caller.peer = sender;
    caller.address = envelope.probe().address();
    SendStatus(caller);
  } else if (envelope.has_release() && callers_.contains(sender.instance)) {
    callers_[sender.instance].released = true;
  } else if (envelope.has_credit() && found != entries_.end()) {
    found->second.job->Grant(envelope.credit().bytes());
  } else if (envelope.has_cancel() && found == entries_.end()) {
    service_->endpoint().Cancel(envelope.request());
  } else if (envelope.has_cancel()) {
    found->second.job->Cancel();
    Abandon(found->second);
    Settle(envelope.request(), lock);
  }
}

void Worker::OnData(const pb::Envelope& envelope, const Message& message) {
  const std::string& id = envelope.request();
  Lock lock(mutex_);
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
  Settle(id, lock);
}

// The transport's cancel ends a send that waits, and drops whatever still comes.
void Worker::Abandon(Entry& entry) {
  if (!std::exchange(entry.forget, true)) service_->endpoint().Cancel(entry.job->id());
}

// Schedules a request that has work, or forgets one that is over. A failed one stays until the
// gateway cancels it: cancelling from here could drop its earlier outputs on their way. It unlocks.
void Worker::Settle(const std::string& id, Lock& lock) {
  std::any state;  // Destroying it runs the handler's code.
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
      if (entry.forget || outcome == Code::kOk) entries_.erase(found);
    } else if (backlog.items > 0) {
      entry.scheduled = true;
      // An end is quick, and its client is waiting for it.
      ready_.insert(backlog.only_the_end ? ready_.begin() : ready_.end(), entry.job);
      work_.notify_one();
    }
  }
  lock.unlock();
}

std::optional<Worker::Task> Worker::Next(base::Time until) {
  while (true) {
    Lock lock(mutex_);
    const auto has_news = [this] { return stopped_ || !ready_.empty(); };
    if (!work_.wait_until(lock, until, has_news) || stopped_) return std::nullopt;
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
    Settle(job->id(), lock);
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
    // The job has ended, and has said why.
  }
  Lock lock(mutex_);
  if (--running_ == 0 && stopped_) calm_.notify_all();
  entries_.at(task.job->id()).scheduled = false;
  Settle(task.job->id(), lock);
}

std::optional<Duration> Worker::Tick() {
  const std::set<std::uint64_t> live = service_->LivePeers();
  const base::Time now = base::Clock::now();
  Lock lock(mutex_);
  std::erase_if(callers_, [&](const auto& caller) { return !live.contains(caller.first); });
  std::vector<std::string> ended;
  std::size_t queued = 0;
  for (auto& [id, entry] : entries_) {
    Job& job = *entry.job;
    const bool orphaned = !live.contains(job.gateway().instance());
    if (now >= drain_deadline_) {
      job.Fail({Code::kUnavailable, "the worker is stopping, and its drain_timeout has passed"});
    } else if (!entry.forget && service_->IsCancelled(id)) {
      job.Cancel();
      entry.forget = true;
      ended.push_back(id);
    } else if (orphaned || now >= job.deadline()) {
      job.Fail({Code::kUnavailable, "the worker has lost touch with the gateway"});
      Abandon(entry);
      ended.push_back(id);
    }
    queued += job.backlog().items;
  }
  service_->recorder().Set(metrics::kStageQueued, {stage_.name}, static_cast<double>(queued));
  service_->recorder().Set(metrics::kStageActive, {stage_.name},
                           static_cast<double>(entries_.size()));

  const bool released =
      std::ranges::all_of(callers_, [](const auto& caller) { return caller.second.released; });
  if (now >= drain_deadline_ || (state_ == pb::STATE_DRAINING && released && entries_.empty())) {
    stopped_ = true;
    work_.notify_all();
    calm_.notify_all();
    return std::nullopt;
  }
  const bool busy = !entries_.empty() || state_ == pb::STATE_DRAINING;
  for (const std::string& id : ended) {
    Settle(id, lock);
    lock.lock();
  }
  return busy ? Service::kBusyTick : kIdleTick;
}

bool Worker::AwaitStop(Duration patience) {
  Lock lock(mutex_);
  return calm_.wait_for(lock, patience, [this] { return stopped_; });
}

base::Time Worker::drain_deadline() {
  const Lock lock(mutex_);
  return drain_deadline_;
}

bool Worker::Close() {
  service_->Close(kLastWords);
  if (thread_.joinable()) thread_.join();
  Lock lock(mutex_);
  stopped_ = true;
  for (const auto& [id, entry] : entries_) entry.job->Cancel();
  work_.notify_all();
  if (calm_.wait_for(lock, kLastWords, [this] { return running_ == 0; })) return true;
  base::Log(LogLevel::kError, "stopping while {} calls of the handler still run", running_);
  return false;
}

}  // namespace tensorferry::pipeline
