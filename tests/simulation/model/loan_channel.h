#pragma once

#include <map>
#include <memory>

#include "channel/channel.h"
#include "simulation/model/handoff.h"

namespace tensorferry::simulation {

class Network;

// Stands in for the shm channel, with a Handoff to and from each process of the same machine.
class LoanChannel final : public channel::Channel {
 public:
  LoanChannel(World& world, Network& network, Process& own)
      : Channel({.name = "loan", .lends = true}), world_(world), network_(network), own_(own) {}
  // The process has closed or died.
  ~LoanChannel() override;

  bool Reaches(PeerId peer) const { return lending_.contains(peer); }

  channel::Reach Connect(const protocol::Profile& peer) override;
  std::optional<Path> PathFor(const channel::PayloadType& type) const override;
  std::shared_ptr<channel::Offer> MakeOffer(PeerId to, channel::Payload payload,
                                            bool exclusive) override;
  channel::OpenedOffer Open(const channel::ReceivedOffer& offer) override;
  void OnRevoke(PeerId peer) override;

 private:
  World& world_;
  Network& network_;
  Process& own_;
  std::map<PeerId, Handoff*> lending_;
  std::map<PeerId, Handoff*> borrowing_;
};

}  // namespace tensorferry::simulation
