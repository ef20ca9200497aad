#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "pipeline/worker/job.h"

namespace tensorferry::pipeline {

// A worker's jobs, and which of them runs next. It is not thread-safe.
//
// A job that has not started may be wanted by another replica, so it runs only with the gateway's
// leave. The table asks for that when a thread is free, and keeps the thread until the answer.
class JobTable {
 public:
  enum class Place : std::uint8_t {
    kUnclaimed,  // It waits for a thread, and has no leave to start.
    kClaimed,    // It waits for that leave.
    kStarting,   // It has the leave, and a thread is free for it.
    kReady,      // It has started, and waits for a thread.
    kRunning,
    kPaused,  // It has work, but its receiver is far behind.
    kIdle,    // It has no work.
  };
  // Its priority, and then its arrival.
  using Rank = std::pair<std::uint64_t, std::uint64_t>;

  struct Entry {
    std::shared_ptr<Job> job;
    Place place = Place::kIdle;
    Rank rank;
    bool has_started = false;
    std::uint32_t claims = 0;
    base::Time asked;                    // When it last asked the gateway, or its call began.
    bool holds_thread = false;           // For a claim that is not overdue.
    bool cancelled_in_endpoint = false;  // Nothing more can arrive for it.
    // Of its present call, which may have run in several parts.
    base::Time began;  // The latest part.
    base::Time first_began;
    Duration handler_time{0};
    bool is_at_end = false;
    bool owes_cancel = false;  // The handler has seen it, and neither its end nor its cancel.
    bool is_stuck = false;
  };

  // What the handler must be called for, besides messages.
  struct Hooks {
    bool end = true;
    bool cancel = true;
  };

  // With batches, a thread counts as one for each request that it can take.
  explicit JobTable(std::uint32_t threads) : threads_(threads) {}

  void set_hooks(Hooks hooks) { hooks_ = hooks; }
  // The places that running batches have left empty, and that nothing else can take meanwhile.
  std::uint32_t unused_places() const { return unused_places_; }
  void SetUnusedPlaces(std::uint32_t places);

  std::unordered_map<std::string, Entry>& entries() { return entries_; }
  Entry* Find(const std::string& id);
  std::size_t running() const { return running_; }
  bool has_free_thread() const { return Spare() > std::ssize(ready_) && unclaimed_.empty(); }
  bool has_work() const { return !starting_.empty() || (!ready_.empty() && Spare() > 0); }

  Entry& Add(std::shared_ptr<Job> job, bool may_start);
  // The gateway's answers to a claim. A recall may also come without one.
  void OnStart(Entry& entry, std::uint32_t claim);
  void Recall(Entry& entry);
  // Call this when anything has happened to the job. It may erase the entry.
  void Update(Entry& entry);
  // Gives up the threads that wait for a gateway that does not answer.
  void ExpireClaims(base::Time now);

  // Repeats a question that has had no answer for a while. The gateway answers with a cancel if the
  // request is over, as when the next stage did its part and died before its word had come.
  static void Remind(Entry& entry, base::Time now);

  // Needs has_work().
  Entry& BeginCall();
  void EndCall(Entry& entry);

  // The jobs and states that have been let go. Destroying them runs the handler's code, so do that
  // with no lock held.
  std::vector<std::shared_ptr<void>> TakeGarbage() { return std::exchange(garbage_, {}); }

 private:
  // The threads that neither run a call nor are kept for one.
  std::int64_t Spare() const;
  void Move(Entry& entry, Place place);
  void Erase(Entry& entry);
  Place PlaceOfStarted(Entry& entry) const;
  void Claim();

  const std::uint32_t threads_;
  Hooks hooks_;
  std::uint32_t unused_places_ = 0;
  std::unordered_map<std::string, Entry> entries_;
  std::map<Rank, Entry*> unclaimed_;
  std::map<Rank, Entry*> claimed_;
  std::map<Rank, Entry*> starting_;
  std::map<Rank, Entry*> ready_;
  std::multiset<std::uint64_t> silent_gateways_;  // One for each claim that is overdue.
  std::size_t running_ = 0;
  std::uint64_t arrivals_ = 0;
  std::vector<std::shared_ptr<void>> garbage_;
};

}  // namespace tensorferry::pipeline
