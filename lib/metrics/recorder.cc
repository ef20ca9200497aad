#include "metrics/recorder.h"

#include <algorithm>

#include "base/clock.h"

namespace tensorferry::metrics {

Recorder::Recorder(Duration longest_time)
    : bounds_(Histogram::kBoundsSeconds.begin(), Histogram::kBoundsSeconds.end()) {
  // The bounds go on as they began: 10, 25, 100, 250 and so on.
  while (bounds_.back() < base::Seconds(longest_time))
    bounds_.push_back(bounds_[bounds_.size() - 2] * 10);
}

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
  Sample& sample = values_[&family][labels];
  sample.counts.resize(bounds_.size() + 1);
  sample.number += base::Seconds(duration);
  ++sample.counts[std::ranges::lower_bound(bounds_, base::Seconds(duration)) - bounds_.begin()];
}

std::string Recorder::Render(const std::string& endpoint, const std::string& group) const {
  const base::MutexLock lock(mutex_);
  return RenderSamples(values_, bounds_, endpoint, group);
}

}  // namespace tensorferry::metrics
