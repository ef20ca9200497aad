#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>

#include "base/clock.h"
#include "base/mutex.h"
#include "metrics/recorder.h"
#include "pipeline/spec/spec.h"

namespace tensorferry::gateway {

// Counts requests and bytes in flight against the gateway's limits. Thread-safe.
class Admission {
 public:
  // One request's share of the limits. Each call throws Failure if the limits have no room.
  class RequestReservation {
   public:
    explicit RequestReservation(Admission& admission);
    ~RequestReservation();
    RequestReservation(const RequestReservation&) = delete;
    RequestReservation& operator=(const RequestReservation&) = delete;

    // A gRPC message's size is unknown until all of it is in memory, so a read reserves
    // max_message until EndRead. One reader is always admitted, and others wait up to `until`.
    void BeginRead(base::Time until);
    void EndRead();
    void Charge(std::uint64_t bytes);

   private:
    Admission& admission_;
    std::uint64_t bytes_ = 0;
    bool reading_ = false;
  };

  // Reserves max_message for a stream, on which a request may arrive at any time. One stream is
  // always admitted, and together they leave a quarter of max_bytes to other calls.
  class StreamReservation {
   public:
    StreamReservation(Admission& admission, base::Time until);
    ~StreamReservation();
    StreamReservation(const StreamReservation&) = delete;
    StreamReservation& operator=(const StreamReservation&) = delete;

   private:
    Admission& admission_;
  };

  Admission(const pipeline::GatewaySpec& limits, metrics::Recorder& recorder);

  // Refuses every request from now on.
  void Close();
  bool closed() const;
  std::uint32_t requests() const;
  bool has_waiting_readers() const { return waiting_ > 0; }

 private:
  // The bytes charged, plus what readers and streams have reserved. The first reader and the first
  // stream are free.
  std::uint64_t Used() const TF_REQUIRES(mutex_);
  void Publish() TF_REQUIRES(mutex_);

  const pipeline::GatewaySpec& limits_;
  metrics::Recorder& recorder_;
  mutable base::Mutex mutex_;
  std::condition_variable freed_;
  std::uint32_t requests_ TF_GUARDED_BY(mutex_) = 0;
  std::uint32_t readers_ TF_GUARDED_BY(mutex_) = 0;
  std::uint32_t streams_ TF_GUARDED_BY(mutex_) = 0;
  std::atomic<std::uint32_t> waiting_{0};
  std::uint64_t bytes_ TF_GUARDED_BY(mutex_) = 0;
  bool closed_ TF_GUARDED_BY(mutex_) = false;
};

}  // namespace tensorferry::gateway
