#include "pipeline/worker/job_table.h"

#include <algorithm>

namespace tensorferry::pipeline {
namespace {

constexpr Duration kClaimPatience = std::chrono::milliseconds(250);
constexpr Duration kReminderInterval = std::chrono::seconds(2);

}  // namespace

JobTable::Entry* JobTable::Find(const std::string& id) {
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : &found->second;
}

std::int64_t JobTable::Spare() const {
  const std::size_t kept = claimed_.size() - silent_gateways_.size() + starting_.size();
  return std::int64_t{threads_} - static_cast<std::int64_t>(running_ + unused_places_ + kept);
}

void JobTable::Move(Entry& entry, Place place) {
  const auto queue_of = [this](Place one) -> std::map<Rank, Entry*>* {
    if (one == Place::kUnclaimed) return &unclaimed_;
    if (one == Place::kClaimed) return &claimed_;
    if (one == Place::kStarting) return &starting_;
    return one == Place::kReady ? &ready_ : nullptr;
  };
  if (entry.place == place) return;
  if (auto* queue = queue_of(entry.place)) queue->erase(entry.rank);
  if (entry.place == Place::kClaimed && !std::exchange(entry.holds_thread, false))
    silent_gateways_.erase(silent_gateways_.find(entry.job->gateway().instance()));
  if (entry.place == Place::kIdle || entry.place == Place::kPaused) {
    // An end is quick, and its client is waiting for it. A call that has paused keeps its place.
    // The priority 0 wraps round to the last.
    const bool is_end = entry.has_started && entry.job->backlog().only_the_end;
    if (!entry.job->continuation.has_value())
      entry.rank = {is_end ? 0 : entry.job->route().priority() - 1, ++arrivals_};
  }
  entry.place = place;
  if (auto* queue = queue_of(place)) queue->emplace(entry.rank, &entry);
}

JobTable::Entry& JobTable::Add(std::shared_ptr<Job> job, bool may_start) {
  const bool starts = may_start && has_free_thread();
  Entry& entry = entries_[job->id()];
  entry.job = std::move(job);
  if (may_start && !starts) entry.job->GiveLeaveBack();
  if (starts) Move(entry, Place::kStarting);
  return entry;
}

void JobTable::OnStart(Entry& entry, std::uint32_t claim) {
  if (entry.place != Place::kClaimed || claim != entry.claims) return;
  const bool starts = entry.holds_thread || Spare() > 0;
  if (!starts) entry.job->GiveLeaveBack();
  Move(entry, starts ? Place::kStarting : Place::kUnclaimed);
  Claim();
}

void JobTable::Recall(Entry& entry) {
  if (entry.has_started) return;
  Erase(entry);
  Claim();
}

void JobTable::Erase(Entry& entry) {
  Move(entry, Place::kIdle);
  const std::shared_ptr<Job> job = std::move(entry.job);
  job->outputs().Drop();
  job->ReportSpans();
  entries_.erase(job->id());
  garbage_.push_back(job);
}

JobTable::Place JobTable::PlaceOfStarted(Entry& entry) const {
  Job& job = *entry.job;
  // A call that has been cut short still has to clean up, on one of the handler's threads.
  if (job.outcome())
    return job.continuation.has_value() ||
                   (entry.owes_cancel && hooks_.cancel && job.is_cancelled())
               ? Place::kReady
               : Place::kIdle;
  const Job::Backlog backlog = job.backlog();
  if (!job.continuation.has_value()) {
    if (backlog.only_the_end && !hooks_.end) job.Finish();
    if (!backlog.has_work || job.outcome()) return Place::kIdle;
  }
  return job.is_blocked() ? Place::kPaused : Place::kReady;
}

// A failed request stays until the gateway cancels it, because cancelling it from here could drop
// earlier outputs that are still on their way.
void JobTable::Update(Entry& entry) {
  if (entry.place == Place::kRunning) return;
  Job& job = *entry.job;
  if (entry.has_started) {
    Move(entry, PlaceOfStarted(entry));
  } else if (entry.place == Place::kIdle && job.backlog().has_work) {
    Move(entry, Place::kUnclaimed);
  }
  // It can end on another thread at any moment.
  const std::optional<Code> outcome = job.outcome();
  if (outcome) Move(entry, PlaceOfStarted(entry));
  if (outcome && entry.place == Place::kIdle) {
    garbage_.push_back(std::exchange(job.state, std::make_shared<std::any>()));
    if (entry.cancelled_in_endpoint || (outcome == Code::kOk && !job.outputs().keeps()))
      Erase(entry);
  }
  Claim();
}

void JobTable::SetUnusedPlaces(std::uint32_t places) {
  unused_places_ = places;
  Claim();
}

void JobTable::Claim() {
  auto ahead = ready_.begin();
  std::int64_t spare = Spare();
  for (auto next = unclaimed_.begin(); next != unclaimed_.end() && spare > 0;) {
    if (ahead != ready_.end() && ahead->first < next->first) {
      ++ahead;
      --spare;
      continue;
    }
    Entry& entry = *(next++)->second;
    if (silent_gateways_.contains(entry.job->gateway().instance())) continue;
    Move(entry, Place::kClaimed);
    entry.holds_thread = true;
    entry.asked = base::Clock::now();
    entry.job->Claim(++entry.claims);
    --spare;
  }
}

void JobTable::ExpireClaims(base::Time now) {
  for (const auto& [rank, entry] : claimed_) {
    if (now - entry->asked > kClaimPatience && std::exchange(entry->holds_thread, false))
      silent_gateways_.insert(entry->job->gateway().instance());
  }
  Claim();
}

void JobTable::Remind(Entry& entry, base::Time now) {
  if (now - entry.asked < kReminderInterval) return;
  entry.asked = now;
  if (entry.place == Place::kClaimed) entry.job->Claim(entry.claims);
  if (entry.place == Place::kIdle && !entry.has_started) entry.job->SayWaiting();
  if (entry.job->outcome() == Code::kOk) entry.job->outputs().Remind();
}

JobTable::Entry& JobTable::BeginCall() {
  Entry& entry = *(starting_.empty() ? ready_ : starting_).begin()->second;
  Move(entry, Place::kRunning);
  entry.has_started = true;
  entry.asked = entry.began = base::Clock::now();
  entry.job->NoteProgress();
  ++running_;
  return entry;
}

void JobTable::EndCall(Entry& entry) {
  --running_;
  entry.is_stuck = false;
  Move(entry, Place::kIdle);
  Update(entry);
}

}  // namespace tensorferry::pipeline
