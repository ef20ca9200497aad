#pragma once

#include <cstdint>
#include <memory>

#include "base/recycler.h"
#include "channel/channel.h"

namespace tensorferry::channel {

inline constexpr std::uint64_t kMaxEmbeddedBytes = 16 * kKiB;

// A small payload is its own descriptor. That saves a slot, and the message that releases it.
class EmbeddedChannel final : public Channel {
 public:
  EmbeddedChannel() : Channel({.name = "embedded", .takes_scratch = true}) {}

  std::optional<Path> PathFor(const PayloadType& type) const override;
  std::shared_ptr<Offer> MakeOffer(PeerId to, Payload payload, bool exclusive) override;
  ScratchOffer MakeScratchOffer(std::uint64_t size) override;
  OpenedOffer Open(const ReceivedOffer& offer) override;

 private:
  class EmbeddedOffer;

  // Enough for a decode step of a few hundred requests.
  static constexpr std::size_t kRecycledBytes = 4 * kMiB;

  base::Recycler<EmbeddedOffer> offers_{kRecycledBytes};
  base::Recycler<void> blocks_{kRecycledBytes};
};

}  // namespace tensorferry::channel
