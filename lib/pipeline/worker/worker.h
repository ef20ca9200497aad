#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "base/mutex.h"
#include "pipeline/worker/job_table.h"
#include "pipeline/worker/launch.h"

namespace tensorferry::pipeline {

// One replica of a stage. Its own thread takes in messages; the caller's threads run the handler,
// each in a loop of Next and Finish, so that they can be Python's.
class Worker {
 public:
  struct Task {
    enum class Kind : std::uint8_t { kMessage, kEnd, kCancel, kContinue };

    Kind kind = Kind::kMessage;
    std::shared_ptr<Job> job;
    std::optional<Message> message;
    // For kContinue: what to go on with, or to drop if the job has ended. A call that gives its
    // thread back leaves a new one in the job.
    std::any continuation;
    bool is_first_call = false;
    bool is_left_out = false;         // Set this if the message was not given to the handler.
    std::uint32_t unused_places = 0;  // Of its batch, in the first task.
  };

  explicit Worker(const Launch& launch);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // Call this once the handler has loaded.
  void SetReady(JobTable::Hooks hooks);
  // The handler's own word on whether it should get requests.
  void SetHealthy(bool healthy);

  // Waits for a task, or with `batch` for several. Finish each. Returns none once the worker has
  // stopped, or at `until`.
  std::vector<Task> Next(base::Time until = base::kNever);
  void Finish(Task task, const std::optional<Failure>& failure);

  // Tells gateways to send no new request. The worker stops when its requests are done, or at
  // the stage's drain_timeout.
  void Drain();
  bool AwaitStop(Duration timeout);
  // base::kNever until Drain is called.
  base::Time drain_deadline();
  // False if a call of the handler still runs.
  bool Close();

 private:
  using Entry = JobTable::Entry;

  // A gateway that has probed this worker.
  struct KnownGateway {
    Peer peer;
    std::string address;  // This worker's address, as the gateway lists it.
    bool released = false;
    std::uint64_t epoch = 0;
    std::uint32_t load = 0;  // Its requests that have or want a thread, at the last tick.
    std::uint32_t paused = 0;
    std::string last_status;
  };

  struct Sequence {
    std::uint64_t gateway = 0;
    std::shared_ptr<std::any> state;
  };

  // Holds the lock. At its end it wakes a thread if there is work, and then, unlocked, destroys
  // what the table has let go.
  class TF_SCOPED_CAPABILITY TableLock {
   public:
    explicit TableLock(Worker& worker) TF_ACQUIRE(worker.mutex_);
    ~TableLock() TF_RELEASE();
    TableLock(const TableLock&) = delete;
    TableLock& operator=(const TableLock&) = delete;

   private:
    Worker& worker_;
  };

  std::optional<Task> NextTask(base::Time until);
  std::uint32_t places() const { return stage_.concurrency * std::max(stage_.batch_size, 1U); }
  void Handle(const pb::Envelope& envelope, const Message& message);
  void HandleRequest(const pb::Envelope& envelope, Entry& entry) TF_REQUIRES(mutex_);
  void OnData(const pb::Envelope& envelope, const Message& message) TF_REQUIRES(mutex_);
  void OnDamage(const std::string& request, const Failure& failure);
  std::shared_ptr<Job> MakeJob(const pb::Envelope& envelope) TF_REQUIRES(mutex_);
  void EndSequence(std::uint64_t sequence) TF_REQUIRES(mutex_);
  void CancelInEndpoint(Entry& entry) TF_REQUIRES(mutex_);
  std::optional<Duration> Tick();
  void Sweep(const std::set<std::uint64_t>& live, base::Time now) TF_REQUIRES(mutex_);
  void Check(Entry& entry, const std::set<std::uint64_t>& live, base::Time now) TF_REQUIRES(mutex_);
  void Publish(base::Time now) TF_REQUIRES(mutex_);
  void SetState(pb::State state) TF_REQUIRES(mutex_);
  // Unless `always`, only if it has changed.
  void SendStatus(KnownGateway& gateway, bool always) TF_REQUIRES(mutex_);

  const StageSpec stage_;
  const std::uint32_t replica_;
  const std::shared_ptr<Service> service_;
  std::timed_mutex gather_mutex_;  // One batch is gathered at a time. It is taken before `mutex_`.

  base::Mutex mutex_;
  std::condition_variable work_;
  std::condition_variable stop_progress_;  // The worker has stopped, or its last call has ended.
  JobTable table_ TF_GUARDED_BY(mutex_);
  std::map<std::uint64_t, Sequence> sequences_ TF_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<void>> ended_states_ TF_GUARDED_BY(mutex_);
  std::map<std::uint64_t, KnownGateway> gateways_ TF_GUARDED_BY(mutex_);
  pb::State state_ TF_GUARDED_BY(mutex_) = pb::STATE_LOADING;
  base::Time drain_deadline_ TF_GUARDED_BY(mutex_) = base::kNever;
  base::Time next_sweep_ TF_GUARDED_BY(mutex_);
  std::uint32_t abandoned_calls_ TF_GUARDED_BY(mutex_) = 0;  // Their requests have ended.
  bool is_healthy_ TF_GUARDED_BY(mutex_) = true;
  bool stopped_ TF_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace tensorferry::pipeline
