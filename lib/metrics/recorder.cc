#include "metrics/recorder.h"

namespace tensorferry::metrics {

void Recorder::Add(const Family& family, const Labels& labels, double amount) {
  const base::MutexLock lock(mutex_);
  values_[&family][labels].number += amount;
}

void Recorder::Set(const Family& family, const Labels& labels, double value) {
  const base::MutexLock lock(mutex_);
  values_[&family][labels].number = value;
}

void Recorder::Observe(const Family& family, const Labels& labels, Duration duration) {
  const base::MutexLock lock(mutex_);
  values_[&family][labels].histogram.Observe(duration);
}

std::string Recorder::Render(const std::string& endpoint, const std::string& group) const {
  const base::MutexLock lock(mutex_);
  return RenderSamples(values_, endpoint, group);
}

}  // namespace tensorferry::metrics
