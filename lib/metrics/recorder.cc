#include "metrics/recorder.h"

namespace tensorferry::metrics {

void Recorder::Add(const Family& family, const Labels& labels, double amount) {
  const std::lock_guard lock(mutex_);
  values_[&family][labels].number += amount;
}

void Recorder::Set(const Family& family, const Labels& labels, double value) {
  const std::lock_guard lock(mutex_);
  values_[&family][labels].number = value;
}

void Recorder::Observe(const Family& family, const Labels& labels, Duration duration) {
  const std::lock_guard lock(mutex_);
  values_[&family][labels].histogram.Observe(duration);
}

}  // namespace tensorferry::metrics
