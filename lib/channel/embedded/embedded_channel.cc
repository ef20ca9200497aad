#include "channel/embedded/embedded_channel.h"

#include <cstring>
#include <utility>

#include "base/hot_path.h"
#include "channel/registry.h"

namespace tensorferry::channel {
namespace {

// An embedded payload waits on the receiver's heap, where no memory limit is watched. So once this
// much is waiting, further ones are staged like any other.
constexpr std::uint64_t kMaxBacklogBytes = 16 * kMiB;

}  // namespace

class EmbeddedChannel::EmbeddedOffer final : public Offer {
 public:
  explicit EmbeddedOffer(Region bytes) : bytes_(std::move(bytes)) {}

  std::string_view channel() const override { return "embedded"; }
  std::string_view descriptor() const override {
    return {reinterpret_cast<const char*>(bytes_.data), bytes_.size};
  }
  Payload source() const override { return {&bytes_, 1}; }

  // At most the size that it was made with.
  std::byte* Resize(std::uint64_t size) {
    bytes_.size = size;
    return bytes_.data;
  }

 private:
  Region bytes_;
};

std::optional<Path> EmbeddedChannel::PathFor(const PayloadType& type) const {
  const bool fits = type.size <= kMaxEmbeddedBytes && type.size * type.backlog < kMaxBacklogBytes;
  if (!fits || type.origin != Origin::kScratch || type.regions != 1) return std::nullopt;
  return Path::kInline;
}

std::shared_ptr<Offer> EmbeddedChannel::MakeOffer(PeerId /*to*/, Payload payload,
                                                  bool /*exclusive*/) {
  return std::make_shared<EmbeddedOffer>(payload.front());
}

TF_HOT_PATH ScratchOffer EmbeddedChannel::MakeScratchOffer(std::uint64_t size) {
  std::shared_ptr<EmbeddedOffer> offer = offers_.Take(size, [](std::size_t bytes) {
    return std::make_shared<EmbeddedOffer>(Region::OnHeap(bytes));
  });
  std::byte* const data = offer->Resize(size);
  return {std::move(offer), data};
}

TF_HOT_PATH OpenedOffer EmbeddedChannel::Open(const ReceivedOffer& offer) {
  if (offer.descriptor.size() != offer.size || offer.size > kMaxEmbeddedBytes)
    throw Corrupt("its embedded payload has the wrong size");
  if (offer.size == 0) return {.path = Path::kInline, .here = true};
  std::shared_ptr<void> block =
      blocks_.Take(offer.size + protocol::kTensorAlignment,
                   [](std::size_t bytes) { return protocol::NewBlock(bytes); });
  std::byte* const data = protocol::AlignedStart(block.get());
  std::memcpy(data, offer.descriptor.data(), offer.size);
  return {.payload = {std::move(block), data, offer.size}, .path = Path::kInline, .here = true};
}

std::unique_ptr<Channel> MakeEmbeddedChannel(const Resources& /*resources*/) {
  return std::make_unique<EmbeddedChannel>();
}

}  // namespace tensorferry::channel
