#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "channel/fetch_queue.h"
#include "channel/rdma/segment_table.h"

namespace tensorferry::channel::rdma {

// One of a peer's devices.
struct RemoteDevice {
  std::string address;
  RemotePlace probe;
};

// Where a payload lies at its sender, and where it goes here.
struct ReadPlan {
  std::vector<std::uint64_t> run_ends;  // Offsets in the payload.
  std::vector<RemotePlace> places;      // For each run, one for each of the peer's devices.
  std::shared_ptr<const RegisteredSegment> target;
};

// Reads one peer's payloads. Each of our devices is a *rail* to one of the peer's, with a thread
// and a port of its own, and the rails share the pieces. A rail that fails leaves them to the
// others, and probes until it works again. Call it under the endpoint's lock.
class PeerReader {
 public:
  struct Times {
    Duration patience;  // A rail has failed once no read has ended for this long.
    Duration idle;      // A port holds tens of MiB, so it closes after this long with no work.
  };

  // `on_news` is called from any thread,
  // when TakeFinished or has_stopped may have changed. Throws Exhausted.
  PeerReader(const Domains& domains, std::vector<RemoteDevice> remote, std::string peer_name,
             Times times, const std::function<void()>& on_news);
  ~PeerReader();
  PeerReader(const PeerReader&) = delete;
  PeerReader& operator=(const PeerReader&) = delete;

  void Fetch(const OfferId& offer, ReadPlan plan, Payload target);
  void Abort(const OfferId& offer) { queue_.Abort(offer); }
  FetchQueue::Finished TakeFinished();
  // Empty unless every rail has failed.
  std::string trouble() const;

  // Fails every fetch. Once it has stopped, destroying it does not wait.
  void Stop();
  bool has_stopped() const { return running_ == 0; }

 private:
  class Rail;

  void Join();
  void RunRail(const std::shared_ptr<const Domain>& domain, std::size_t index);
  std::shared_ptr<const ReadPlan> PlanOf(const OfferId& offer) const;
  void OnRailDown(const std::string& why);
  void OnRailUp();
  // False if it has been stopped meanwhile.
  bool Sleep(Duration time);

  const std::vector<RemoteDevice> remote_;
  const std::string peer_name_;
  const Times times_;
  const std::function<void()> on_news_;
  FetchQueue queue_;

  mutable base::Mutex mutex_;
  std::condition_variable stopped_;
  std::map<OfferId, std::shared_ptr<const ReadPlan>> plans_ TF_GUARDED_BY(mutex_);
  std::size_t rails_up_ TF_GUARDED_BY(mutex_);
  std::string trouble_ TF_GUARDED_BY(mutex_);
  base::RateLimit warnings_{std::chrono::minutes(1)};
  std::atomic<bool> stopping_{false};
  std::atomic<std::size_t> running_{0};
  std::vector<std::thread> threads_;
};

}  // namespace tensorferry::channel::rdma
