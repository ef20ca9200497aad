#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>

#include "base/clock.h"
#include "base/mutex.h"
#include "metrics/recorder.h"
#include "pipeline/spec/spec.h"
#include "pipeline/status.h"

namespace tensorferry::gateway {

// Counts requests and bytes in flight against the gateway's limits. It never waits. Thread-safe.
class Admission : public std::enable_shared_from_this<Admission> {
 public:
  // One request's share of the limits. Each call throws Failure if the limits have no room.
  class RequestReservation {
   public:
    explicit RequestReservation(Admission& admission);
    ~RequestReservation();
    RequestReservation(const RequestReservation&) = delete;
    RequestReservation& operator=(const RequestReservation&) = delete;

    void Charge(std::uint64_t bytes);
    void Refund(std::uint64_t bytes);
    // Moves so much of the charge to the result, which refunds it when it is destroyed.
    std::shared_ptr<void> Detach(std::uint64_t bytes);

   private:
    Admission& admission_;
    std::uint64_t bytes_ = 0;
  };

  // What a call may have to queue for. The first to ask for each always gets it.
  enum Room : std::uint8_t {
    // A gRPC message's size is unknown until all of it is in memory, so a read takes max_message.
    kMessage,
    // So does a stream, on which a request may arrive at any time. Together, streams leave a
    // quarter of max_bytes to other calls.
    kStream,
    // Inputs leave room in the arena for the replies.
    kArena,
  };

  // Some room, or a place in the queue for it.
  class Claim {
   public:
    // Unless it is granted at once, `on_granted` runs later. That is under locks, so it may only
    // hand the news to another thread.
    Claim(Admission& admission, Room room, std::uint64_t bytes, std::function<void()> on_granted);
    ~Claim();
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;

    bool granted() const { return granted_; }
    // Why it has not been.
    pipeline::Failure Refusal() const;

   private:
    friend class Admission;
    const std::shared_ptr<Admission> admission_;  // An input's memory may outlive the gateway.
    const Room room_;
    const std::uint64_t bytes_;
    std::function<void()> on_granted_;
    std::list<Claim*>::iterator place_;
    std::atomic<bool> granted_{false};
  };

  // Inputs may take `arena_bytes` of the arena.
  Admission(pipeline::GatewaySpec limits, std::uint64_t arena_bytes, metrics::Recorder& recorder);

  // Refuses every request from now on.
  void Close() { closed_ = true; }
  bool closed() const { return closed_; }
  std::uint32_t requests() const;
  // Whether a call is waiting for room, or has been refused since `time`.
  bool IsWantedSince(base::Time time) const;

 private:
  struct Queue {
    std::list<Claim*> waiting;
    std::uint32_t holders = 0;
    std::uint64_t bytes = 0;
  };

  // The bytes charged, plus what reads and streams have reserved beyond the first of each.
  std::uint64_t Used() const TF_REQUIRES(mutex_);
  bool Fits(const Claim& claim) const TF_REQUIRES(mutex_);
  void Grant(Claim& claim) TF_REQUIRES(mutex_);
  void GrantWaiting() TF_REQUIRES(mutex_);
  [[noreturn]] void Refuse(const std::string& why) TF_REQUIRES(mutex_);
  void Refund(std::uint64_t bytes) TF_EXCLUDES(mutex_);
  void Publish() TF_REQUIRES(mutex_);

  const pipeline::GatewaySpec limits_;
  const std::uint64_t arena_bytes_;
  metrics::Recorder& recorder_;
  std::atomic<bool> closed_{false};
  mutable base::Mutex mutex_;
  std::array<Queue, 3> queues_ TF_GUARDED_BY(mutex_);
  std::uint32_t requests_ TF_GUARDED_BY(mutex_) = 0;
  std::uint64_t bytes_ TF_GUARDED_BY(mutex_) = 0;
  base::Time last_refusal_ TF_GUARDED_BY(mutex_);
};

}  // namespace tensorferry::gateway
