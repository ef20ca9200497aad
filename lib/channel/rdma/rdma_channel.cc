#include <fmt/core.h>

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <utility>

#include "base/text.h"
#include "channel/rdma/peer_reader.h"
#include "channel/rdma/server.h"
#include "channel/registry.h"
#include "channel/waker.h"
#include "tensorferry/wire/v1/wire.pb.h"
#include "transport/address.h"

namespace tensorferry::channel {
namespace rdma {
namespace {

constexpr std::string_view kUnavailable = "rdma_unavailable";
constexpr std::string_view kUnregistered = "rdma_unregistered";
constexpr std::string_view kDown = "rdma_down";

class RdmaOffer final : public PlainOffer {
 public:
  RdmaOffer(const Channel& channel, Payload payload, std::string descriptor,
            std::shared_ptr<Offer> backup)
      : PlainOffer(channel, payload, std::move(descriptor)), backup_(std::move(backup)) {}

 private:
  const std::shared_ptr<Offer> backup_;
};

// The receiver's network card reads the payload from the sender's arena into its own. The sender's
// code does not run for that, so the protocol has it confirm each read.
class RdmaChannel final : public Channel {
 public:
  explicit RdmaChannel(const Resources& resources)
      : Channel({.name = "rdma", .needs_confirmation = true}),
        host_(resources.host),
        idle_(std::max<Duration>(resources.config.arena_idle, std::chrono::seconds(1))),
        waker_(resources.poller, [this](const std::set<PeerId>& woken) { OnWake(woken); }) {
    for (const std::string_view reason :
         {kUnavailable, kUnregistered, kDown, std::string_view("rdma_failed")})
      host_.CountFallback(reason, 0);
    try {
      Start(resources);
    } catch (const Error& error) {
      servers_.clear();
      domains_.clear();
      obstacle_ = error.what();
      base::Log(LogLevel::kWarning, "`paths` names rdma, but it cannot be used: {}", obstacle_);
    }
  }

  std::string Advertise() const override {
    pb::RdmaAdvertisement out;
    if (!domains_.empty()) out.set_provider(domains_.front()->device().provider);
    for (const ReadServer& server : servers_) {
      pb::RdmaAdvertisement::Device& device = *out.add_devices();
      device.set_address(server.address());
      device.set_probe_address(server.probe().address);
      device.set_probe_key(server.probe().key);
    }
    return out.SerializeAsString();
  }

  Reach Connect(const Profile& peer) override {
    Disconnect(peer.peer.instance);  // This session may be replacing another.
    const auto advertised = peer.channels.find(traits().name);
    if (advertised == peer.channels.end())
      return {.usable = false, .reason = "forbidden", .detail = "its settings leave out rdma"};
    const auto unavailable = [](const std::string& why) {
      return Reach{.usable = false,
                   .reason = std::string(kUnavailable),
                   .detail = "RDMA cannot be used: " + why,
                   .is_fault = true};
    };
    if (domains_.empty()) return unavailable(obstacle_);
    pb::RdmaAdvertisement theirs;
    if (!theirs.ParseFromString(advertised->second) || theirs.devices().empty() ||
        std::cmp_greater(theirs.devices_size(), kMaxDevices)) {
      return unavailable("it has no device");
    }
    if (theirs.provider() != domains_.front()->device().provider)
      return unavailable(
          fmt::format("its provider is {} (rdma.provider)", base::Quote(theirs.provider())));
    RemotePeer& remote = peers_[peer.peer.instance] = {peer.peer.name};
    for (const auto& device : theirs.devices())
      remote.devices.push_back({device.address(), {device.probe_address(), device.probe_key()}});
    return {};
  }

  void Disconnect(PeerId peer) override {
    auto entry = peers_.extract(peer);
    if (entry && entry.mapped().reader)
      leaving_.emplace_back(std::move(entry.mapped().reader))->Stop();
  }

  std::string Trouble(PeerId peer) const override {
    const PeerReader* reader = ReaderOf(peer);
    return reader != nullptr ? reader->trouble() : "";
  }

  std::optional<Path> PathFor(const PayloadType& type) const override {
    if (type.origin != Origin::kSlot || type.kind != MemoryKind::kArena) return std::nullopt;
    return Path::kRdma;
  }

  std::shared_ptr<Offer> MakeOffer(PeerId to, Payload payload, bool /*exclusive*/) override {
    pb::RdmaOffer out;
    for (const Region& run : payload) {
      const auto segment = segments_->Find(run.data);
      if (!segment) {
        out.clear_runs();
        break;
      }
      out.add_runs(run.size);
      for (const MemoryRegion& region : segment->regions) {
        out.add_runs(region.PlaceOf(run.data).address);
        out.add_runs(region.PlaceOf(run.data).key);
      }
    }
    std::shared_ptr<Offer> backup = host_.MakeBackupOffer(*this, to, payload);
    if (backup) {
      out.mutable_backup_channel()->assign(backup->channel());
      out.mutable_backup_descriptor()->assign(backup->descriptor());
    }
    return std::make_shared<RdmaOffer>(*this, payload, out.SerializeAsString(), std::move(backup));
  }

  OpenedOffer Open(const ReceivedOffer& offer) override {
    const pb::RdmaOffer in = Parse(offer);
    OpenedOffer opened{.path = Path::kRdma,
                       .backup = std::make_shared<protocol::BackupOffer>(
                           protocol::BackupOffer{in.backup_channel(), in.backup_descriptor()})};
    if (!peers_.contains(offer.id.peer)) {
      opened.fallback_reason = kUnavailable;
    } else if (in.runs().empty()) {
      opened.fallback_reason = kUnregistered;
    } else {
      PlanFor(offer, in);
      if (!Trouble(offer.id.peer).empty()) opened.fallback_reason = kDown;
    }
    return opened;
  }

  void Fetch(const ReceivedOffer& offer, Payload target) override {
    const PeerId id = offer.id.peer;
    if (!peers_.contains(id)) return host_.FinishFetch(offer.id, PeerLost("its sender has gone"));
    ReadPlan plan = PlanFor(offer, Parse(offer));
    plan.target = segments_->Find(target.front().data);
    if (!plan.target) {
      host_.CountFallback(kUnregistered, 1);
      return host_.FinishFetch(
          offer.id, Exhausted("there is no room that is registered for RDMA (arena.max, pin.max)"));
    }
    RemotePeer& peer = peers_.at(id);
    if (!peer.reader) {
      peer.reader = std::make_unique<PeerReader>(
          domains_, peer.devices, peer.name,
          PeerReader::Times{host_.self().peer_timeout / 2, idle_}, [this, id] { waker_.Wake(id); });
    }
    peer.reader->Fetch(offer.id, std::move(plan), target);
  }

  void Abort(const OfferId& offer) override {
    if (PeerReader* reader = ReaderOf(offer.peer)) reader->Abort(offer);
  }

 private:
  struct RemotePeer {
    std::string name;
    std::vector<RemoteDevice> devices;
    std::unique_ptr<PeerReader> reader;  // From its first payload.
  };

  void Start(const Resources& resources) {
    const std::string host = transport::Address::Parse(host_.self().peer.address, "").host;
    for (DeviceInfo& device : ChooseDevices(resources.config, host))
      servers_.emplace_back(domains_.emplace_back(std::make_shared<Domain>(std::move(device))));
    segments_ = std::make_shared<SegmentTable>(domains_);
    resources.staging.SetOnPinned([table = std::weak_ptr(segments_)](std::span<std::byte> segment) {
      const auto segments = table.lock();
      return segments ? segments->Add(segment) : nullptr;
    });
  }

  static pb::RdmaOffer Parse(const ReceivedOffer& offer) {
    pb::RdmaOffer in;
    if (in.ParseFromArray(offer.descriptor.data(), static_cast<int>(offer.descriptor.size())))
      return in;
    throw Corrupt("its RDMA offer is malformed");
  }

  // A wrong address or key is for the sender's device to refuse.
  ReadPlan PlanFor(const ReceivedOffer& offer, const pb::RdmaOffer& in) const {
    const int words = 1 + 2 * static_cast<int>(peers_.at(offer.id.peer).devices.size());
    ReadPlan plan;
    std::uint64_t end = 0;
    for (int run = 0; run + words <= in.runs_size() && end < offer.size; run += words) {
      if (in.runs(run) == 0 || in.runs(run) > protocol::kMaxPayloadBytes) break;
      plan.run_ends.push_back(end += in.runs(run));
      for (int i = run + 1; i < run + words; i += 2)
        plan.places.push_back({in.runs(i), in.runs(i + 1)});
    }
    if (end < offer.size) throw Corrupt("it is larger than its RDMA offer");
    return plan;
  }

  PeerReader* ReaderOf(PeerId peer) const {
    const auto found = peers_.find(peer);
    return found != peers_.end() ? found->second.reader.get() : nullptr;
  }

  void Finish(PeerReader& reader) {
    for (auto& [offer, failure] : reader.TakeFinished())
      host_.FinishFetch(offer, std::move(failure));
  }

  void OnWake(const std::set<PeerId>& woken) {
    for (const PeerId peer : woken) {
      if (PeerReader* reader = ReaderOf(peer)) Finish(*reader);
    }
    leaving_.remove_if([&](const std::unique_ptr<PeerReader>& reader) {
      const bool has_stopped = reader->has_stopped();
      Finish(*reader);
      return has_stopped;
    });
  }

  Host& host_;
  const Duration idle_;
  Waker waker_;
  Domains domains_;  // Empty if it could not start.
  std::string obstacle_;
  std::list<ReadServer> servers_;
  std::shared_ptr<SegmentTable> segments_;
  // Last, so that their threads have ended before the rest goes.
  std::map<PeerId, RemotePeer> peers_;
  std::list<std::unique_ptr<PeerReader>> leaving_;
};

}  // namespace
}  // namespace rdma

std::unique_ptr<Channel> MakeRdmaChannel(const Resources& resources) {
  const Config& config = resources.config;
  const bool is_left_out =
      !config.channels.empty() && std::ranges::count(config.channels, "rdma") == 0;
  if (!config.Allows(Path::kRdma) || is_left_out) return nullptr;
  return std::make_unique<rdma::RdmaChannel>(resources);
}

}  // namespace tensorferry::channel
