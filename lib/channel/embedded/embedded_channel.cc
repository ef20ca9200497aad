#include "channel/embedded/embedded_channel.h"

#include <cstring>
#include <utility>

#include "channel/registry.h"

namespace tensorferry::channel {
namespace {

// An embedded payload waits on the receiver's heap, where no memory limit is watched. So once this
// much is waiting, further ones are staged like any other.
constexpr std::uint64_t kMaxBacklogBytes = 16 * kMiB;

class EmbeddedOffer final : public Offer {
 public:
  explicit EmbeddedOffer(Region bytes) : bytes_(std::move(bytes)) {}

  std::string_view channel() const override { return "embedded"; }
  void Describe(std::string& descriptor) const override {
    if (bytes_.size != 0)
      descriptor.assign(reinterpret_cast<const char*>(bytes_.data), bytes_.size);
  }
  Payload source() const override { return {&bytes_, 1}; }

 private:
  const Region bytes_;
};

}  // namespace

std::optional<Path> EmbeddedChannel::PathFor(const PayloadType& type) const {
  const bool fits = type.size <= kMaxEmbeddedBytes && type.size * type.backlog < kMaxBacklogBytes;
  if (!fits || type.origin != Origin::kScratch || type.regions != 1) return std::nullopt;
  return Path::kInline;
}

std::shared_ptr<Offer> EmbeddedChannel::MakeOffer(PeerId /*to*/, Payload payload,
                                                  bool /*exclusive*/) {
  return std::make_shared<EmbeddedOffer>(payload.front());
}

OpenedOffer EmbeddedChannel::Open(const ReceivedOffer& offer) {
  if (offer.descriptor.size() != offer.size || offer.size > kMaxEmbeddedBytes)
    throw Corrupt("its embedded payload has the wrong size");
  OpenedOffer opened{.payload = Region::OnHeap(offer.size), .path = Path::kInline, .here = true};
  if (offer.size != 0) std::memcpy(opened.payload.data, offer.descriptor.data(), offer.size);
  return opened;
}

std::unique_ptr<Channel> MakeEmbeddedChannel(const Resources& /*resources*/) {
  return std::make_unique<EmbeddedChannel>();
}

}  // namespace tensorferry::channel
