#include "memory/staging.h"

#include "memory/ladder.h"
#include "memory/pinner.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {

Staging::Staging(const Config& config, const std::string& name, const base::RunDir& run_dir,
                 const std::string& stem, const OnRetire& on_retire)
    : pin_max_(config.pin_max),
      ladder_(base::MakeProcessBound<Ladder>(config, name, run_dir, stem, on_retire)) {}

Staging::~Staging() { Close(); }

std::shared_ptr<Slot> Staging::Reserve(const Request& request) { return ladder().Reserve(request); }

void Staging::Warm() { ladder().Warm(); }

void Staging::PinPeerSegment(const std::shared_ptr<Segment>& segment) {
  if (segment->tier() == Tier::kArena) segment->PinPeersInBackground(pin_max_);
}

Stats Staging::stats() const {
  Stats stats = ladder().stats();
  Pinner::Get().Report(stats);
  stats.pinned_limit_bytes = pin_max_;
  return stats;
}

Survey Staging::TakeSurvey(std::size_t slots) const { return ladder().TakeSurvey(slots); }

void Staging::Close() {
  if (!birthplace_.inherited()) ladder_->Close();
}

Ladder& Staging::ladder() const {
  if (birthplace_.inherited()) throw Closed("this endpoint belongs to the parent process");
  return *ladder_;
}

}  // namespace tensorferry::memory
