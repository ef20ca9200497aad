#include "simulation/model/remote_read_channel.h"

#include <algorithm>
#include <string>
#include <utility>

#include "simulation/model/process.h"

namespace tensorferry::simulation {

// Its descriptor is an index into the network's exposed memory.
class RemoteReadChannel::RemoteOffer final : public channel::Offer {
 public:
  RemoteOffer(Network& network, Region slot)
      : slot_(std::move(slot)),
        index_(std::to_string(network.exposed.size())),
        exposed_(network.exposed.emplace_back(Network::Exposed{slot_.data})) {}

  std::string_view channel() const override { return "remote_read"; }
  std::string_view descriptor() const override { return index_; }
  channel::Payload source() const override {
    return {&slot_, exposed_.staged == slot_.size ? 1U : 0U};
  }
  void OnStaged(std::uint64_t size) override { exposed_.staged = size; }

 private:
  const Region slot_;
  const std::string index_;
  Network::Exposed& exposed_;
};

struct RemoteReadChannel::Read {
  channel::OfferId offer;
  const Network::Exposed& source;
  Region target;  // It holds nothing, as hardware would not.
  std::weak_ptr<void> target_alive;
  std::uint64_t landed = 0;
  bool aborted = false;
  bool channel_gone = false;
};

RemoteReadChannel::~RemoteReadChannel() {
  for (const auto& [offer, read] : reads_) read->channel_gone = true;
}

std::optional<Path> RemoteReadChannel::PathFor(const channel::PayloadType& type) const {
  return type.origin == channel::Origin::kSlot ? std::optional(Path::kInline) : std::nullopt;
}

std::shared_ptr<channel::Offer> RemoteReadChannel::MakeOffer(PeerId to, channel::Payload payload,
                                                             bool /*exclusive*/) {
  auto offer = MakeProvisionalOffer(to, payload);
  offer->OnStaged(payload.front().size);
  return offer;
}

std::shared_ptr<channel::Offer> RemoteReadChannel::MakeProvisionalOffer(PeerId /*to*/,
                                                                        channel::Payload payload) {
  return std::make_shared<RemoteOffer>(network_, payload.front());
}

channel::OpenedOffer RemoteReadChannel::Open(const channel::ReceivedOffer& /*offer*/) {
  return {.path = Path::kInline};
}

void RemoteReadChannel::Fetch(const channel::ReceivedOffer& offer, channel::Payload target) {
  const Region& place = target.front();
  const Network::Exposed& source = network_.exposed.at(std::stoull(std::string(offer.descriptor)));
  ReadNextPiece(reads_[offer.id] = std::make_shared<Read>(
                    Read{offer.id, source, {.data = place.data, .size = place.size}, place.keep}));
}

void RemoteReadChannel::Abort(const channel::OfferId& offer) {
  if (const auto found = reads_.find(offer); found != reads_.end()) found->second->aborted = true;
}

void RemoteReadChannel::ReadNextPiece(const std::shared_ptr<Read>& read) {
  const bool is_slow = !network_.healed() && world_.Percent(15);
  world_.At(world_.now() + world_.UpTo(is_slow ? kPeerTimeout : 3ms), [this, read] {
    if (!read->channel_gone) LandPiece(read);
  });
}

void RemoteReadChannel::LandPiece(const std::shared_ptr<Read>& read) {
  const std::uint64_t size = std::min(protocol::kChunkBytes, read->target.size - read->landed);
  if (read->landed + size <= read->source.staged) {
    if (read->aborted) world_.Count("bytes that landed after an abort");
    world_.Require(!read->target_alive.expired(),
                   "promise 1: {} freed a target while a read was still writing to it", own_.id());
    const Region piece{.data = read->source.data + read->landed, .size = size};
    CopyChunk(piece, read->target.Part(read->landed, size));
    if (IsPoisoned(piece, read->landed)) world_.Count("bytes that changed in flight");
    read->landed += size;
  }
  const bool fails = !network_.healed() && world_.Percent(3);
  if (!fails && !read->aborted && read->landed < read->target.size) return ReadNextPiece(read);
  own_.At(world_.now(), [this, offer = read->offer, fails] {
    reads_.erase(offer);
    host_.FinishFetch(offer,
                      fails ? std::optional<Error>(PeerLost("a read failed")) : std::nullopt);
  });
}

}  // namespace tensorferry::simulation
