#pragma once

#include <sys/types.h>

#include <string>

#include "base/log.h"
#include "base/mutex.h"
#include "io/fd.h"
#include "pipeline/spec/spec.h"
#include "tensorferry/pipeline/v1/pipeline.pb.h"

namespace tensorferry::gateway {

// Chooses the requests to trace, and hands their spans to a child process, which exports them with
// OpenTelemetry's Python SDK. A collector that is slow or gone thus cannot hold the gateway up.
// Thread-safe.
class Tracer {
 public:
  // Throws ConfigError if tracing is on, and the exporter does not start.
  explicit Tracer(const pipeline::GatewaySpec& spec);
  // Gives the exporter a moment to send what it has.
  ~Tracer();
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;

  // `traceparent` is valid, or empty.
  bool Samples(const std::string& traceparent) const;
  // It never waits. Spans that the exporter has no room for are dropped, with a warning.
  void Export(const pipeline::v1::Spans& spans);
  // Starts an exporter that has ended again.
  void Tick();

 private:
  // Returns an errno.
  int Start() TF_REQUIRES(mutex_);

  const bool is_on_;
  const std::uint64_t one_in_;
  base::RateLimit warnings_{std::chrono::minutes(1)};
  base::RateLimit restarts_{std::chrono::seconds(10)};
  base::Mutex mutex_;
  io::Fd socket_ TF_GUARDED_BY(mutex_);
  pid_t exporter_ TF_GUARDED_BY(mutex_) = 0;
};

}  // namespace tensorferry::gateway
