#include "transport/ring/ring_transport.h"

#include <algorithm>
#include <utility>

namespace tensorferry::transport {
namespace {

// Peers wake nobody for this long after a spin. A caller that is between two receives would
// otherwise lose its message to the progress thread, at the cost of two wake-ups.
constexpr Duration kAfterSpin = std::chrono::milliseconds(1);

}  // namespace

bool RingTransport::Send(protocol::PeerId to, const pb::Frame& frame,
                         const protocol::Region* bytes) {
  const auto writer = writers_.find(to);
  if (writer == writers_.end() || bytes != nullptr) return false;
  writer->second->Send(frame);
  return true;
}

bool RingTransport::Send(protocol::PeerId to, const protocol::Batch& batch) {
  const auto writer = writers_.find(to);
  if (writer == writers_.end()) return false;
  writer->second->Send(batch);
  return true;
}

void RingTransport::ListRings() {
  std::erase(ends_, nullptr);
  std::vector<std::shared_ptr<Ring>> rings;
  rings.reserve(ends_.size());
  for (const RingEnd* end : ends_) rings.emplace_back(end->rings_, &end->input_);
  rings_ = rings.empty() ? nullptr : std::make_shared<RingList::element_type>(std::move(rings));
}

Transport::Progress RingTransport::Advance() {
  if (std::exchange(ends_changed_, false)) ListRings();
  is_watched_ = rings_ && sessions_.now() < watched_until_;
  if (!rings_) return {};
  // By index: reading a frame can add an end.
  for (std::size_t i = 0; i < ends_.size(); ++i) {  // NOLINT(modernize-loop-convert)
    if (ends_[i] != nullptr && ends_[i]->input_.HasInput()) ends_[i]->Read();
  }
  for (const std::shared_ptr<Ring>& ring : *rings_) ring->WaitForInput(!is_watched_);
  const auto has_input = [](const std::shared_ptr<Ring>& ring) { return ring->HasInput(); };
  return {.more = ends_changed_ || (!is_watched_ && std::ranges::any_of(*rings_, has_input)),
          .next = is_watched_ ? watched_until_ : base::kNever};
}

RingTransport::RingList RingTransport::BeginSpin(Duration spin) {
  if (!rings_) return nullptr;
  watched_until_ = sessions_.now() + spin + kAfterSpin;
  is_watched_ = true;
  return rings_;
}

}  // namespace tensorferry::transport
