#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "base/mutex.h"
#include "pipeline/worker/job.h"
#include "pipeline/worker/launch.h"

namespace tensorferry::pipeline {

// One replica of a stage. Its own thread takes in messages; the caller's threads run the handler,
// each in a loop of Next and Finish, so that they can be Python's.
class Worker {
 public:
  struct Task {
    std::shared_ptr<Job> job;
    std::optional<Message> message;
    bool is_end = false;  // The request's end, which has no message.
    base::Time started;
  };

  explicit Worker(const Launch& launch);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // Call this once the handler has loaded.
  void SetReady();

  // Waits for a task. Returns nothing once the worker has stopped, or at `until`.
  std::optional<Task> Next(base::Time until = base::kNever);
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
  struct Entry {
    std::shared_ptr<Job> job;
    bool scheduled = false;              // In `ready_`, or with the handler.
    bool cancelled_in_endpoint = false;  // Nothing more can arrive for it.
  };

  // A gateway that has probed this worker.
  struct KnownGateway {
    Peer peer;
    std::string address;  // This worker's address, as the gateway lists it.
    bool released = false;
  };

  void Handle(const pb::Envelope& envelope, const Message& message);
  void OnData(const pb::Envelope& envelope, const Message& message);
  void CancelInEndpoint(Entry& entry) TF_REQUIRES(mutex_);
  // Queues a request that has work, or forgets one that is over. Returns the handler's state of a
  // request that is over. Destroying that runs the handler's code, so unlock first.
  [[nodiscard]] std::any Reschedule(const std::string& id) TF_REQUIRES(mutex_);
  std::optional<Duration> Tick();
  void SetState(pb::State state) TF_REQUIRES(mutex_);
  void SendStatus(const KnownGateway& gateway) TF_REQUIRES(mutex_);

  const StageSpec stage_;
  const std::shared_ptr<Service> service_;

  base::Mutex mutex_;
  std::condition_variable work_;
  std::condition_variable stop_progress_;  // The worker has stopped, or its last call has ended.
  std::map<std::string, Entry> entries_ TF_GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<Job>> ready_ TF_GUARDED_BY(mutex_);
  std::map<std::uint64_t, KnownGateway> gateways_ TF_GUARDED_BY(mutex_);
  pb::State state_ TF_GUARDED_BY(mutex_) = pb::STATE_LOADING;
  base::Time drain_deadline_ TF_GUARDED_BY(mutex_) = base::kNever;
  std::size_t running_ TF_GUARDED_BY(mutex_) = 0;
  bool stopped_ TF_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace tensorferry::pipeline
