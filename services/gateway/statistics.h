#pragma once

#include <map>
#include <string>

#include "base/clock.h"
#include "base/mutex.h"
#include "inference/inference.pb.h"

namespace tensorferry::gateway {

// Each pipeline's requests so far, as Triton's statistics extension counts them. Thread-safe.
class Statistics {
 public:
  // When a request reached each point.
  struct Times {
    base::Time arrived = base::Clock::now();
    base::Time read;  // Its first message is in place.
    base::Time routed;
    base::Time left_pipeline;
  };

  // The request ends now.
  void Add(const std::string& pipeline, const Times& times, bool succeeded);
  inference::ModelStatistics Of(const std::string& pipeline) const;

 private:
  mutable base::Mutex mutex_;
  std::map<std::string, inference::ModelStatistics> by_pipeline_ TF_GUARDED_BY(mutex_);
};

}  // namespace tensorferry::gateway
