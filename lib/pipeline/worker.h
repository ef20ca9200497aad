#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "pipeline/job.h"
#include "pipeline/launch.h"

namespace tensorferry::pipeline {

// One replica of a stage. Its own thread takes in messages; the caller's threads run the handler,
// each in a loop of Next and Finish, so that they can be Python's.
class Worker {
 public:
  struct Task {
    std::shared_ptr<Job> job;
    std::optional<Message> message;
    bool is_end = false;  // Of the request. It then has no message.
    base::Time started;
  };

  explicit Worker(const Launch& launch);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // Once the handler has loaded.
  void SetReady();

  // Waits for a task. Nothing once the worker has stopped, or at `until`.
  std::optional<Task> Next(base::Time until = base::kNever);
  void Finish(Task task, const std::optional<Failure>& failure);

  // Has gateways send no new request. The worker stops when those that it was given are done, or at
  // the stage's drain_timeout.
  void Drain();
  bool AwaitStop(Duration patience);
  // Never, until it drains.
  base::Time drain_deadline();
  // False if a call of the handler still runs.
  bool Close();

 private:
  struct Entry {
    std::shared_ptr<Job> job;
    bool scheduled = false;  // In `ready_`, or with the handler.
    bool forget = false;     // Nothing more can arrive for it.
  };

  // A gateway that has probed this worker.
  struct Caller {
    Peer peer;
    std::string address;  // Ours, as it knows it.
    bool released = false;
  };

  using Lock = std::unique_lock<std::mutex>;

  void Handle(const pb::Envelope& envelope, const Message& message);
  void OnData(const pb::Envelope& envelope, const Message& message);
  void Abandon(Entry& entry);
  void Settle(const std::string& id, Lock& lock);
  std::optional<Duration> Tick();
  void Enter(pb::State state);
  void SendStatus(const Caller& caller);

  const StageSpec stage_;
  const std::shared_ptr<Service> service_;

  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable calm_;
  std::map<std::string, Entry> entries_;
  std::deque<std::shared_ptr<Job>> ready_;
  std::map<std::uint64_t, Caller> callers_;
  pb::State state_ = pb::STATE_LOADING;
  base::Time drain_deadline_ = base::kNever;
  std::size_t running_ = 0;
  bool stopped_ = false;

  std::thread thread_;
};

}  // namespace tensorferry::pipeline
