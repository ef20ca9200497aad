#include "gateway/statistics.h"

namespace tensorferry::gateway {
namespace {

void AddDuration(inference::StatisticDuration* total, Duration time) {
  total->set_count(total->count() + 1);
  total->set_ns(total->ns() + time / std::chrono::nanoseconds(1));
}

}  // namespace

void Statistics::Add(const std::string& pipeline, const Times& times, bool succeeded) {
  const base::Time now = base::Clock::now();
  const base::MutexLock lock(mutex_);
  inference::ModelStatistics& model = by_pipeline_[pipeline];
  model.set_last_inference(std::chrono::system_clock::now().time_since_epoch() /
                           std::chrono::milliseconds(1));
  inference::InferStatistics& totals = *model.mutable_inference_stats();
  if (!succeeded) return AddDuration(totals.mutable_fail(), now - times.arrived);
  model.set_inference_count(model.inference_count() + 1);
  model.set_execution_count(model.inference_count());
  AddDuration(totals.mutable_success(), now - times.arrived);
  AddDuration(totals.mutable_compute_input(), times.read - times.arrived);
  AddDuration(totals.mutable_queue(), times.routed - times.read);
  AddDuration(totals.mutable_compute_infer(), times.left_pipeline - times.routed);
  AddDuration(totals.mutable_compute_output(), now - times.left_pipeline);
}

inference::ModelStatistics Statistics::Of(const std::string& pipeline) const {
  const base::MutexLock lock(mutex_);
  const auto found = by_pipeline_.find(pipeline);
  return found != by_pipeline_.end() ? found->second : inference::ModelStatistics();
}

}  // namespace tensorferry::gateway
