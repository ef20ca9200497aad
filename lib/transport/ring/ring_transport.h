#pragma once

#include <map>
#include <memory>
#include <vector>

#include "protocol/session/session_table.h"
#include "transport/ring/ring_ends.h"
#include "transport/transport.h"

namespace tensorferry::transport {

// Frames through shared memory, for `lane: ring`. Each RingEnd joins it while it lives.
class RingTransport final : public Transport {
 public:
  // They stay mapped for as long as the list is held.
  using RingList = std::shared_ptr<const std::vector<std::shared_ptr<Ring>>>;

  RingTransport(protocol::SessionTable& sessions, OnPeerMalformed on_malformed)
      : sessions_(sessions), on_malformed_(std::move(on_malformed)) {}

  bool Send(protocol::PeerId to, const pb::Frame& frame, const protocol::Region* bytes) override;
  bool Send(protocol::PeerId to, const protocol::Batch& batch) override;
  Progress Advance() override;
  Progress Outlook() const override {
    return {ends_changed_, is_watched_ ? watched_until_ : base::kNever};
  }

  // A caller is about to watch the rings for `spin`, so peers need not wake us. Returns the rings,
  // or null if there is none.
  RingList BeginSpin(Duration spin);
  // It is about to sleep instead.
  void EndSpin() { watched_until_ = base::Time::min(); }

 private:
  friend class RingEnd;
  friend class RingReader;
  friend class RingWriter;

  void ListRings();

  protocol::SessionTable& sessions_;
  const OnPeerMalformed on_malformed_;
  std::vector<RingEnd*> ends_;  // Null for one that has closed since the last ListRings.
  std::map<protocol::PeerId, RingWriter*> writers_;
  RingList rings_;  // Those that we read. Null if there is none.
  bool ends_changed_ = false;
  base::Time watched_until_ = base::Time::min();
  bool is_watched_ = false;  // Peers may not be waking us.
  protocol::Batch decoded_;  // Only for its memory.
};

}  // namespace tensorferry::transport
