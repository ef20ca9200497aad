#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "base/clock.h"
#include "metrics/recorder.h"
#include "pipeline/spec.h"

namespace tensorferry::gateway {

// Counts requests and bytes in flight against the gateway's limits. Thread-safe.
class Admission {
 public:
  // One request's share. What refuses throws Failure.
  class Pass {
   public:
    explicit Pass(Admission& admission);
    ~Pass();
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;

    // A gRPC message's size is unknown until all of it is in memory, so reading one takes room for
    // the largest. There is always room for one reader.
    void BeginRead(base::Time until);
    void EndRead();
    void Charge(std::uint64_t bytes);

   private:
    Admission& admission_;
    std::uint64_t bytes_ = 0;
    bool reading_ = false;
  };

  // The same room for a stream on which a request may come at any time. There is always room for
  // one, and streams leave a quarter of max_bytes to others.
  class Ear {
   public:
    Ear(Admission& admission, base::Time until);
    ~Ear();
    Ear(const Ear&) = delete;
    Ear& operator=(const Ear&) = delete;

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
  // With what is set aside for messages that are yet to come, but for the first of each kind.
  std::uint64_t Used() const;
  void Publish();

  const pipeline::GatewaySpec& limits_;
  metrics::Recorder& recorder_;
  mutable std::mutex mutex_;
  std::condition_variable freed_;
  std::uint32_t requests_ = 0;
  std::uint32_t readers_ = 0;
  std::uint32_t ears_ = 0;
  std::atomic<std::uint32_t> waiting_{0};
  std::uint64_t bytes_ = 0;
  bool closed_ = false;
};

}  // namespace tensorferry::gateway
