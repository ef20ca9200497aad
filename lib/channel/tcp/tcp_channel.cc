#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "channel/registry.h"
#include "channel/tcp/peer_links.h"
#include "channel/waker.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::channel {
namespace tcp {
namespace {

constexpr std::string_view kBlocked = "tcp_blocked";

// Payloads go over TCP connections of their own, beside ZeroMQ's, and are read straight into place.
class TcpChannel final : public Channel {
 public:
  explicit TcpChannel(const Resources& resources)
      : Channel({.name = kName, .fills_any_memory = true}),
        host_(resources.host),
        poller_(resources.poller),
        connector_(resources, [this](const Secrets::Token& greeting) { return Find(greeting); }) {
    host_.CountFallback(kBlocked, 0);
  }

  std::string Advertise() const override { return connector_.Advertise(); }

  Reach Connect(const Profile& peer) override {
    const PeerId id = peer.peer.instance;
    Disconnect(id);  // This session may be replacing another.
    if (!peer.channels.contains(kName)) return {};
    auto links = std::make_unique<PeerLinks>(host_, connector_, *offers_, peer,
                                             [this, id] { waker_->Wake(id); });
    if (!links->way()) return {.usable = false};
    if (!OpenWaker()) {
      return {.usable = false,
              .reason = std::string(kBlocked),
              .detail = "there was no file descriptor for the tcp channel (ulimit -n)",
              .is_fault = true};
    }
    peers_[id] = std::move(links);
    return {};
  }

  void Disconnect(PeerId peer) override {
    if (auto entry = peers_.extract(peer))
      leaving_.emplace_back(std::move(entry.mapped()))->Leave();
    AdvanceLeaving();
  }

  std::string Trouble(PeerId peer) const override {
    const PeerLinks* links = Find(peer);
    return links != nullptr ? links->trouble() : "";
  }

  std::optional<Path> PathFor(const PayloadType& type) const override {
    if (type.origin != Origin::kSlot || type.kind == MemoryKind::kDevice) return std::nullopt;
    return Path::kInline;
  }

  std::shared_ptr<Offer> MakeOffer(PeerId to, Payload payload, bool /*exclusive*/) override {
    const Region whole = Region::Join(payload);
    return offers_->Add(*this, to, whole, whole.size);
  }

  std::shared_ptr<Offer> MakeProvisionalOffer(PeerId to, Payload payload) override {
    // Chunks can be served only once all is staged.
    if (!Trouble(to).empty()) return nullptr;
    return offers_->Add(*this, to, payload.front(), 0);
  }

  OpenedOffer Open(const ReceivedOffer& offer) override {
    OfferTable::NumberOf(offer);
    PeerLinks* links = Find(offer.id.peer);
    const bool works = links != nullptr && links->CanFetch(offer.id);
    return {.path = Path::kInline, .fallback_reason = works ? "" : kBlocked};
  }

  void Fetch(const ReceivedOffer& offer, Payload target) override {
    peers_.at(offer.id.peer)->Fetch(offer, target);
  }

  void Abort(const OfferId& offer) override {
    if (PeerLinks* links = Find(offer.peer)) links->Abort(offer);
  }

  void OnFrame(const OfferId& offer, std::string_view body, const Region* /*bytes*/) override {
    pb::TcpSetup frame;
    if (!frame.ParseFromArray(body.data(), static_cast<int>(body.size())))
      return host_.OnMalformed(offer.peer, "a frame of the tcp channel is malformed");
    if (PeerLinks* links = Find(offer.peer)) return links->OnFrame(offer, frame);
  }

  void OnRevoke(PeerId peer) override {
    if (PeerLinks* links = Find(peer)) links->CloseLinks();
  }

  void Tick() override {
    connector_.RetryAccept();
    for (const auto& [id, links] : peers_) links->Advance();
  }

 private:
  PeerLinks* Find(PeerId peer) const {
    const auto found = peers_.find(peer);
    return found != peers_.end() ? found->second.get() : nullptr;
  }

  Link* Find(const Secrets::Token& greeting) const {
    for (const auto& [id, links] : peers_) {
      if (Link* link = links->FindLink(greeting)) return link;
    }
    return nullptr;
  }

  // Only once there is a peer across TCP, since most endpoints never have one.
  bool OpenWaker() try {
    if (!waker_) waker_.emplace(poller_, [this](const std::set<PeerId>& woken) { OnWake(woken); });
    return true;
  } catch (const Exhausted&) {
    return false;
  }

  void OnWake(const std::set<PeerId>& woken) {
    for (const PeerId peer : woken) {
      if (PeerLinks* links = Find(peer)) links->Advance();
    }
    AdvanceLeaving();
  }

  void AdvanceLeaving() {
    for (const auto& links : leaving_) links->Advance();
    leaving_.remove_if([](const auto& links) { return links->is_bare(); });
  }

  Host& host_;
  io::Poller& poller_;
  std::optional<Waker> waker_;
  const std::shared_ptr<OfferTable> offers_ = std::make_shared<OfferTable>();
  Connector connector_;
  // Last, so that their threads have ended before the rest goes.
  std::map<PeerId, std::unique_ptr<PeerLinks>> peers_;
  std::list<std::unique_ptr<PeerLinks>> leaving_;
};

}  // namespace
}  // namespace tcp

std::unique_ptr<Channel> MakeTcpChannel(const Resources& resources) {
  return std::make_unique<tcp::TcpChannel>(resources);
}

}  // namespace tensorferry::channel
