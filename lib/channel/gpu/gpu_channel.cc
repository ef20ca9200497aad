#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "base/log.h"
#include "channel/registry.h"
#include "channel/shm/shm_channel.h"
#include "device/device_segment.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::channel {
namespace {

constexpr std::string_view kGpuHidden = "gpu_hidden";
constexpr std::string_view kGpuUnreachable = "gpu_unreachable";
constexpr std::string_view kGpuRefused = "gpu_refused";

// A loan of GPU memory. Its descriptor waits until the receiver has mapped the device arena. If
// that fails, the payload is copied to the host, where another channel can fetch it.
class GpuOffer final : public Offer {
 public:
  GpuOffer(Host& host, ShmChannel& shm, PeerId to, Payload payload)
      : host_(host),
        shm_(shm),
        to_(to),
        segment_(device::DeviceSegment::Containing(payload.front().data)),
        loan_(shm.MakeOffer(to, payload, false)) {}

  std::string_view channel() const override { return "gpu"; }
  // With no descriptor, the receiver gets an error in the message's place.
  std::string_view descriptor() const override {
    return on_host_->failed ? "" : loan_->descriptor();
  }
  Payload source() const override {
    return on_host_->done ? Payload(&on_host_->copy, 1) : Payload();
  }

  bool ready() const override {
    const Lender* lender = shm_.LenderTo(to_);
    const auto mapped =
        lender != nullptr ? lender->HasMapped(segment_->description().id) : std::nullopt;
    if (mapped == false && !std::exchange(on_host_->started, true)) CopyToHost();
    return mapped == true || on_host_->done || on_host_->failed;
  }

 private:
  struct HostCopy {
    Region copy;
    bool started = false;
    bool done = false;
    bool failed = false;
  };

  void CopyToHost() const {
    const Payload lent = loan_->source();
    on_host_->failed = lent.empty();
    if (lent.empty()) return;
    const auto download = [on_host = on_host_, payload = lent.front(), segment = segment_] {
      try {
        const Region copy = Region::OnHeap(payload.size);
        segment->Download(payload.data, {copy.data, copy.size});
        on_host->copy = copy;
      } catch (const std::exception& error) {
        base::Log(LogLevel::kError, "cannot copy a message out of the device arena: {}",
                  error.what());
      }
    };
    host_.RunInBackground("download", download, [on_host = on_host_, &host = host_, to = to_] {
      (on_host->copy.size != 0 ? on_host->done : on_host->failed) = true;
      host.OnOfferReady(to);
    });
  }

  Host& host_;
  const ShmChannel& shm_;
  const PeerId to_;
  const std::shared_ptr<device::DeviceSegment> segment_;
  const std::shared_ptr<Offer> loan_;
  const std::shared_ptr<HostCopy> on_host_ = std::make_shared<HostCopy>();
};

// A peer on this node reads the payload in place, in our device arena. Segments, loans and releases
// are those of the channel `shm`.
class GpuChannel final : public Channel {
 public:
  explicit GpuChannel(const Resources& resources)
      : Channel({.name = "gpu", .lends = true}),
        host_(resources.host),
        shm_(*resources.shm),
        own_gpu_(resources.config.cuda_device) {
    for (const std::string_view reason :
         {kGpuHidden, kGpuUnreachable, kGpuRefused, std::string_view("gpu_checksum")})
      host_.CountFallback(reason, 0);
    try {
      gpus_ = device::ListGpus();
    } catch (const ConfigError& error) {
      base::Log(LogLevel::kWarning, "cuda.arena is set, but {}. Host tensors are unaffected",
                error.what());
    }
  }

  std::string Advertise() const override {
    pb::GpuAdvertisement out;
    for (std::size_t source = 0; source < gpus_.size(); ++source) {
      bool is_readable = gpus_[source].shares_memory;
      for (int reader = 0; reader < std::ssize(gpus_); ++reader)
        is_readable =
            is_readable && (own_gpu_.value_or(reader) != reader || gpus_[reader].reads[source]);
      is_readable ? out.add_readable(gpus_[source].uuid) : out.add_unreachable(gpus_[source].uuid);
    }
    return out.SerializeAsString();
  }

  Reach Connect(const Profile& peer) override {
    const auto advertised = peer.channels.find(traits().name);
    pb::GpuAdvertisement theirs;
    if (shm_.LenderTo(peer.peer.instance) == nullptr || advertised == peer.channels.end() ||
        !theirs.ParseFromString(advertised->second)) {
      return {.usable = false};
    }
    std::vector<std::string_view>& obstacles = obstacles_[peer.peer.instance] = {};
    for (const device::Gpu& gpu : gpus_) {
      if (std::ranges::count(theirs.readable(), gpu.uuid) > 0) {
        obstacles.emplace_back();
      } else {
        obstacles.push_back(std::ranges::count(theirs.unreachable(), gpu.uuid) > 0 ? kGpuUnreachable
                                                                                   : kGpuHidden);
      }
    }
    return {};
  }

  void Disconnect(PeerId peer) override { obstacles_.erase(peer); }

  std::string_view GpuObstacle(PeerId peer, int ordinal) const override {
    const Lender* lender = shm_.LenderTo(peer);
    if (lender != nullptr && lender->has_refused_gpu_memory()) return kGpuRefused;
    const std::vector<std::string_view>& obstacles = obstacles_.at(peer);
    return ordinal < std::ssize(obstacles) ? obstacles[ordinal] : kGpuHidden;
  }

  std::optional<Path> PathFor(const PayloadType& type) const override {
    if (type.origin != Origin::kSlot || type.kind != MemoryKind::kDevice) return std::nullopt;
    return Path::kGpu;
  }

  std::shared_ptr<Offer> MakeOffer(PeerId to, Payload payload, bool /*exclusive*/) override {
    return std::make_shared<GpuOffer>(host_, shm_, to, payload);
  }

  OpenedOffer Open(const ReceivedOffer& offer) override { return shm_.Open(offer); }

 private:
  Host& host_;
  ShmChannel& shm_;
  const std::optional<int> own_gpu_;
  std::vector<device::Gpu> gpus_;
  std::map<PeerId, std::vector<std::string_view>> obstacles_;  // By our ordinals.
};

}  // namespace

std::unique_ptr<Channel> MakeGpuChannel(const Resources& resources) {
  return resources.config.cuda_arena > 0 ? std::make_unique<GpuChannel>(resources) : nullptr;
}

}  // namespace tensorferry::channel
