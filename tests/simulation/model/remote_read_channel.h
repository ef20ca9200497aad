#pragma once

#include <map>
#include <memory>

#include "channel/channel.h"
#include "simulation/model/memory.h"
#include "simulation/model/world.h"

namespace tensorferry::simulation {

class Network;
class Process;

// A channel like RDMA. The receiver's hardware reads the sender's memory piece by piece, whatever
// either process does meanwhile, so bytes can change in flight and can land after an abort.
class RemoteReadChannel final : public channel::Channel {
 public:
  RemoteReadChannel(World& world, Network& network, Process& own, channel::Host& host)
      : Channel({.name = "remote_read", .needs_confirmation = true}),
        world_(world),
        network_(network),
        own_(own),
        host_(host) {}
  ~RemoteReadChannel() override;

  std::optional<Path> PathFor(const channel::PayloadType& type) const override;
  std::shared_ptr<channel::Offer> MakeOffer(PeerId to, channel::Payload payload,
                                            bool exclusive) override;
  std::shared_ptr<channel::Offer> MakeProvisionalOffer(PeerId to,
                                                       channel::Payload payload) override;
  channel::OpenedOffer Open(const channel::ReceivedOffer& offer) override;
  void Fetch(const channel::ReceivedOffer& offer, channel::Payload target) override;
  void Abort(const channel::OfferId& offer) override;

 private:
  class RemoteOffer;
  struct Read;

  void ReadNextPiece(const std::shared_ptr<Read>& read);
  void LandPiece(const std::shared_ptr<Read>& read);

  World& world_;
  Network& network_;
  Process& own_;
  channel::Host& host_;
  std::map<channel::OfferId, std::shared_ptr<Read>> reads_;
};

}  // namespace tensorferry::simulation
