#include "memory/staging.h"

#include <utility>

#include "memory/limits/sizing.h"
#include "memory/pinning/pinner.h"
#include "memory/tiered_allocator.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {

Staging::Staging(const Config& config, const std::string& name, const io::RunDir& run_dir,
                 const std::string& stem, const OnRetire& on_retire)
    : pin_max_(PinBudget(config)),
      allocator_(base::MakeProcessBound<TieredAllocator>(config, name, run_dir, stem, on_retire)) {}

Staging::~Staging() { Close(); }

std::shared_ptr<Slot> Staging::Reserve(const Request& request) {
  return allocator().Reserve(request);
}

bool Staging::HasSpillArena() const { return allocator().HasSpillArena(); }

void Staging::SetOnPinned(OnPinned on_pinned) { allocator().SetOnPinned(std::move(on_pinned)); }

void Staging::Warm() { allocator().Warm(); }

void Staging::PinPeerSegment(const std::shared_ptr<Segment>& segment) {
  if (segment->tier() == Tier::kArena) segment->PinPeersInBackground(pin_max_);
}

Stats Staging::stats() const {
  Stats stats = allocator().stats();
  Pinner::Get().Report(stats);
  stats.pinned_limit_bytes = pin_max_;
  return stats;
}

Survey Staging::TakeSurvey(std::size_t slots) const { return allocator().TakeSurvey(slots); }

void Staging::Close() {
  if (!fork_stamp_.inherited()) allocator_->Close();
}

TieredAllocator& Staging::allocator() const {
  if (fork_stamp_.inherited()) throw Closed("this endpoint belongs to the parent process");
  return *allocator_;
}

}  // namespace tensorferry::memory
