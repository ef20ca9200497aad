#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "channel/fetcher.h"

namespace tensorferry::channel {

// An endpoint's channels, and each peer's route through them. To the protocol it stands for them
// all. It does no I/O of its own, and needs the endpoint's lock.
class ChannelSet final : public protocol::Channels {
 public:
  // `self` must outlive it.
  ChannelSet(Profile& self, Environment& environment);
  ~ChannelSet() override;

  // Makes the channels, best first, and adds those that `allowed` names to the profile. An empty
  // list allows all. Throws ConfigError if it names one that does not exist.
  using Factory = std::function<std::vector<std::unique_ptr<Channel>>(Host& host)>;
  void Start(protocol::SessionTable& sessions, const Factory& make,
             const std::vector<std::string>& allowed);
  // Destroys them, once every background job has ended.
  void Stop();

  const Route& Connect(const Profile& peer);
  void Disconnect(PeerId peer);
  // Null for a peer that has no session.
  const Route* RouteTo(PeerId peer) const;
  // Whether a payload in our device arena on that GPU can go to the peer. If both have such a
  // channel and it cannot, the reason is counted.
  bool TakesFromGpu(PeerId peer, int ordinal) const;
  // For payloads whose reader is not known yet. It needs no lock.
  const Route& own_route() const { return own_route_; }

  // Call it after every batch of events. Returns whether to call it again at once.
  bool Advance();
  // Whether Advance may have anything to do before `next_tick`.
  bool has_work() const { return fetcher_.has_work(); }
  bool holds_lent_targets() const { return fetcher_.holds_lent_targets(); }
  base::Time next_tick() const;

  // These are as in Channel, for all of them.
  void OnSegmentRetired(std::uint64_t segment);
  bool HasHungUp(PeerId peer) const;
  void ForEachLoan(const std::function<void(PeerId, const Region&)>& visit) const;

 private:
  class SessionHost;

  OpenedOffer Open(const ReceivedOffer& offer) override;
  void Fetch(const ReceivedOffer& offer, OpenedOffer opened, protocol::TargetPlan plan) override;
  void Abort(const OfferId& offer) override { fetcher_.Abort(offer); }
  bool LacksRoom(const OfferId& offer) const override { return fetcher_.LacksRoom(offer); }
  void OnFrame(const OfferId& offer, const pb::ChannelFrame& frame, const Region& bytes) override;
  void OnReconnect(PeerId peer) override;
  void OnRevoke(PeerId peer) override;

  // Null unless it is one that we advertise.
  Channel* Find(std::string_view name) const;

  Profile& self_;
  Environment& environment_;
  Fetcher::Routes routes_;
  Route own_route_;
  Fetcher fetcher_{self_, routes_, environment_};
  std::unique_ptr<SessionHost> host_;
  std::vector<std::unique_ptr<Channel>> channels_;  // Last, so that they go before the targets.
};

}  // namespace tensorferry::channel
