#pragma once

#include <cstdint>
#include <memory>

#include "channel/channel.h"

namespace tensorferry::channel {

inline constexpr std::uint64_t kMaxEmbeddedBytes = 16 * kKiB;

// A small payload is its own descriptor. That saves a slot, and the message that releases it.
class EmbeddedChannel final : public Channel {
 public:
  EmbeddedChannel() : Channel({.name = "embedded", .takes_scratch = true}) {}

  std::optional<Path> PathFor(const PayloadType& type) const override;
  std::shared_ptr<Offer> MakeOffer(PeerId to, Payload payload, bool exclusive) override;
  OpenedOffer Open(const ReceivedOffer& offer) override;
};

}  // namespace tensorferry::channel
