#include "channel/channel_set.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::channel {

// Gives channels their view of the sessions.
class ChannelSet::SessionHost final : public Host {
 public:
  SessionHost(protocol::SessionTable& table, const Fetcher::Routes& routes, Fetcher& fetcher,
              Environment& environment)
      : sessions(table), routes_(routes), fetcher_(fetcher), environment_(environment) {}

  const Profile& self() const override { return sessions.self(); }
  base::Time now() const override { return sessions.now(); }
  void TickBy(base::Time when) override { next_tick = std::min(next_tick, when); }

  void RunInBackground(const std::string& queue, std::function<void()> work,
                       std::function<void()> then) override {
    environment_.RunInBackground(queue, std::move(work), std::move(then));
  }

  std::shared_ptr<Offer> MakeBackupOffer(const Channel& first, PeerId to,
                                         Payload payload) override {
    const auto next = routes_.at(to).Choose(PayloadType::Of(Region::Join(payload)), &first);
    if (!next || next->channel->traits().fetches_any_offer) return nullptr;
    return next->channel->MakeOffer(to, payload, false);
  }

  void FinishFetch(const OfferId& offer, std::optional<Error> failure) override {
    fetcher_.Finish(offer, std::move(failure));
  }

  void OnArrival(const OfferId& offer, std::uint64_t size) override {
    protocol::Session* session = sessions.Find(offer.peer, offer.epoch);
    const Region* target = fetcher_.TargetOf(offer);
    if (session != nullptr && target != nullptr) session->OnArrival(offer.seq, *target, size);
  }

  Offer* FindOffer(const OfferId& offer) override {
    const protocol::Session* session = sessions.Find(offer.peer, offer.epoch);
    return session != nullptr ? session->outbox().FindOffer(offer.seq) : nullptr;
  }

  void OnOfferReady(PeerId to) override {
    if (protocol::Session* session = sessions.Find(to)) session->outbox().Flush();
  }

  void SendFrame(std::string_view channel, const OfferId& offer, std::string body,
                 const Region* bytes) override {
    if (protocol::Session* session = sessions.Find(offer.peer, offer.epoch))
      session->SendChannelFrame(channel, offer.seq, std::move(body), bytes);
  }

  std::optional<base::Time> LastHeard(PeerId peer) const override {
    const protocol::Session* session = sessions.Find(peer);
    return session != nullptr ? std::optional(session->last_heard()) : std::nullopt;
  }

  void OnPeerDied(PeerId peer) override {
    sessions.End(peer, protocol::PeerState::kGone, "has died");
  }

  void CountFallback(std::string_view reason, std::uint64_t count) override {
    environment_.CountFallback(reason, count);
  }

  void OnMalformed(PeerId from, std::string_view why) override {
    environment_.OnMalformed(from, why);
  }

  protocol::SessionTable& sessions;
  base::Time next_tick = base::kNever;

 private:
  const Fetcher::Routes& routes_;
  Fetcher& fetcher_;
  Environment& environment_;
};

ChannelSet::ChannelSet(Profile& self, Environment& environment)
    : self_(self), environment_(environment) {}

ChannelSet::~ChannelSet() = default;

void ChannelSet::Start(protocol::SessionTable& sessions, const Factory& make,
                       const std::vector<std::string>& allowed) {
  host_ = std::make_unique<SessionHost>(sessions, routes_, fetcher_, environment_);
  channels_ = make(*host_);
  own_route_.paths = self_.paths;
  std::vector<std::string_view> names;
  for (const auto& channel : channels_) {
    const std::string_view name = names.emplace_back(channel->traits().name);
    // Messages with no bytes must always be able to go.
    const bool is_needed = channel->traits().takes_scratch;
    if (!allowed.empty() && !is_needed && std::ranges::count(allowed, name) == 0) continue;
    self_.channels.emplace(name, channel->Advertise());
    own_route_.channels.push_back(channel.get());
  }
  for (const std::string& name : allowed) {
    if (std::ranges::count(names, name) != 0) continue;
    throw ConfigError(fmt::format("channels: there is no channel {}. There are {}",
                                  base::Quote(name), fmt::join(names, ", ")));
  }
  if (!allowed.empty() && !own_route_.Best()) {
    throw ConfigError(
        fmt::format("channels: none of {} can carry a large payload by a path that `paths` allows",
                    fmt::join(allowed, ", ")));
  }
}

void ChannelSet::Stop() {
  routes_.clear();
  own_route_.channels.clear();
  channels_.clear();
  fetcher_.Clear();
}

const Route& ChannelSet::Connect(const Profile& peer) {
  Route route{.paths = self_.paths & peer.paths, .checksum = self_.checksum || peer.checksum};
  for (const auto& channel : channels_) {
    const std::string_view name = channel->traits().name;
    Reach reach = channel->Connect(peer);
    route.same_node = route.same_node || reach.same_node;
    const bool is_shared = self_.channels.contains(name) && peer.channels.contains(name);
    if (reach.usable && !is_shared) {
      reach.reason = "forbidden";
      reach.detail = fmt::format(
          "{} leaves out {}",
          self_.channels.contains(name) ? "its `channels` setting" : "the `channels` setting here",
          name);
    }
    // A channel that ranks below one in use is not missed.
    const bool is_missed = !reach.reason.empty() && !route.Best();
    // The first cause is the one reported, unless a later one is a fault.
    if (is_missed && (route.reason.empty() || (reach.is_fault && !route.is_fault))) {
      route.reason = reach.reason;
      route.detail = reach.detail;
      route.is_fault = reach.is_fault;
    }
    if (reach.usable && is_shared) route.channels.push_back(channel.get());
  }
  return routes_[peer.peer.instance] = std::move(route);
}

void ChannelSet::Disconnect(PeerId peer) {
  routes_.erase(peer);
  for (const auto& channel : channels_) channel->Disconnect(peer);
}

const Route* ChannelSet::RouteTo(PeerId peer) const {
  const auto found = routes_.find(peer);
  return found == routes_.end() ? nullptr : &found->second;
}

bool ChannelSet::TakesFromGpu(PeerId peer, int ordinal) const {
  const Route& route = routes_.at(peer);
  const auto choice = route.Choose({protocol::kChunkBytes, MemoryKind::kDevice});
  if (!choice) return false;
  // A checksum is computed on the host.
  const std::string_view obstacle =
      route.checksum ? "gpu_checksum" : choice->channel->GpuObstacle(peer, ordinal);
  if (!obstacle.empty()) environment_.CountFallback(obstacle, 1);
  return obstacle.empty();
}

Channel* ChannelSet::Find(std::string_view name) const {
  for (Channel* channel : own_route_.channels) {
    if (channel->traits().name == name) return channel;
  }
  return nullptr;
}

OpenedOffer ChannelSet::Open(const ReceivedOffer& offer) {
  Channel* channel = Find(offer.channel);
  if (channel == nullptr) {
    throw Corrupt(fmt::format("it needs the channel {}, which is not allowed here",
                              base::Quote(offer.channel.substr(0, protocol::kMaxNameBytes))));
  }
  OpenedOffer opened = channel->Open(offer);
  if (!opened.fallback_reason.empty()) {
    environment_.CountFallback(opened.fallback_reason, 1);
    const auto fallback = fetcher_.FallbackFor(*channel, offer, opened.backup);
    if (!fallback) {
      throw Exhausted(fmt::format(
          "the channel {} cannot take it ({}), and `paths` or `channels` forbids the rest",
          offer.channel, opened.fallback_reason));
    }
    opened.path = fallback->path;
  }
  if (offer.size == 0 && !opened.here) throw Corrupt("it has no bytes to fetch");
  if (offer.size != 0 && !self_.paths.Has(opened.path)) {
    throw Corrupt(
        fmt::format("it needs the path {}, which `paths` forbids", ToString(opened.path)));
  }
  if (opened.here) channel->received_bytes += offer.size;
  return opened;
}

void ChannelSet::Fetch(const ReceivedOffer& offer, OpenedOffer opened, protocol::TargetPlan plan) {
  Channel& channel = *Find(offer.channel);
  const Route::Choice choice = opened.fallback_reason.empty()
                                   ? Route::Choice{&channel, opened.path}
                                   : fetcher_.FallbackFor(channel, offer, opened.backup).value();
  fetcher_.Start(offer, choice, std::move(opened), std::move(plan));
}

void ChannelSet::OnFrame(const OfferId& offer, const pb::ChannelFrame& frame, const Region& bytes) {
  Channel* channel = Find(frame.channel());
  if (channel == nullptr)
    return environment_.OnMalformed(offer.peer, "a frame is of no known channel");
  channel->OnFrame(offer, frame.body(), frame.has_bytes() ? &bytes : nullptr);
}

void ChannelSet::OnReconnect(PeerId peer) {
  for (const auto& channel : channels_) channel->OnReconnect(peer);
}

void ChannelSet::OnRevoke(PeerId peer) {
  if (environment_.IsClosing()) return;
  for (const auto& channel : channels_) channel->OnRevoke(peer);
}

bool ChannelSet::Advance() {
  if (host_->now() >= host_->next_tick) {
    host_->next_tick = base::kNever;
    for (const auto& channel : channels_) channel->Tick();
  }
  return fetcher_.Advance(host_->sessions);
}

base::Time ChannelSet::next_tick() const { return std::min(host_->next_tick, fetcher_.next_due()); }

void ChannelSet::OnSegmentRetired(std::uint64_t segment) {
  for (const auto& channel : channels_) channel->OnSegmentRetired(segment);
}

bool ChannelSet::HasHungUp(PeerId peer) const {
  return std::ranges::any_of(channels_, [&](const auto& one) { return one->HasHungUp(peer); });
}

void ChannelSet::ForEachLoan(const std::function<void(PeerId, const Region&)>& visit) const {
  for (const auto& channel : channels_) channel->ForEachLoan(visit);
}

}  // namespace tensorferry::channel
