#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string_view>
#include <unordered_map>

#include "channel/registry.h"
#include "channel/shm/borrower.h"
#include "channel/shm/lender.h"

namespace tensorferry::channel {

// Ends the name of the socket in run_dir at which an endpoint borrows.
inline constexpr std::string_view kHandoffSuffix = ".handoff";

// A peer on this node reads the payload in place, in one of our segments: the path is shm for the
// arena, and file for the spill arena. Segments and releases travel over handoff sockets, one to
// each such peer and one from each. A hang-up on either is how a peer's death is seen.
class ShmChannel final : public Channel {
 public:
  explicit ShmChannel(const Resources& resources);

  Reach Connect(const Profile& peer) override;
  std::optional<Path> PathFor(const PayloadType& type) const override;
  std::shared_ptr<Offer> MakeOffer(PeerId to, Payload payload, bool exclusive) override;
  OpenedOffer Open(const ReceivedOffer& offer) override;
  void OnRevoke(PeerId peer) override;
  void Tick() override;
  void OnSegmentRetired(std::uint64_t segment) override;
  bool HasHungUp(PeerId peer) const override { return hung_up_.contains(peer); }
  void ForEachLoan(const std::function<void(PeerId, const Region&)>& visit) const override;

  // Null unless the peer is on this node, and has not hung up.
  Lender* LenderTo(PeerId peer) const;

 private:
  class LoanOffer;

  // Returns 0 or errno: ENOENT means that the peer is on another node.
  int ConnectLender(const Profile& profile);
  void Accept();
  void PumpLender(PeerId peer);
  void PumpBorrower(std::uint64_t number);
  void OnHangUp(PeerId peer);
  void EndHungUpPeers();

  const Resources resources_;
  Host& host_;
  io::Fd listener_;
  io::Poller::Watch listener_watch_;

  std::map<PeerId, std::unique_ptr<Lender>> lenders_;
  std::uint64_t accepted_ = 0;
  std::map<std::uint64_t, std::unique_ptr<Borrower>> borrowers_;  // By the order accepted.
  std::unordered_map<PeerId, std::uint64_t> borrower_of_;
  std::map<PeerId, base::Time> hung_up_;
  bool accept_failed_ = false;
};

}  // namespace tensorferry::channel
