#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "channel/shm/borrower.h"
#include "channel/shm/lender.h"
#include "io/fd.h"
#include "io/poller.h"
#include "io/run_dir.h"
#include "protocol/node.h"
#include "transport/presence.h"
#include "transport/transport.h"

namespace tensorferry::channel {

using transport::OnPeerMalformed;

// The handoff sockets of one endpoint: one to each same-node peer, and one from each. A hang-up on
// either is how a peer's death is seen.
class Handoffs {
 public:
  Handoffs(transport::Presence& presence, io::Poller& poller, protocol::Node& node,
           memory::Staging& staging, OnPeerMalformed on_malformed);

  // Connects to `peer`, unless connected. Returns 0 or errno: ENOENT means that it is on another
  // node.
  int Connect(protocol::PeerId peer, bool with_ring);
  Lender* LenderTo(protocol::PeerId peer) const;
  const std::map<protocol::PeerId, std::unique_ptr<Lender>>& lenders() const { return lenders_; }

  // `to` must have a lender.
  protocol::Loan Lend(protocol::PeerId to, const memory::Slot& slot, protocol::Payload payload,
                      bool exclusive);
  protocol::Borrowed Borrow(protocol::PeerId from, const protocol::Loan& loan, std::uint64_t size);

  // Whether `peer` has hung up. Its session ends once its last frames have had time to arrive.
  bool HasHungUp(protocol::PeerId peer) const { return hung_up_.contains(peer); }

  // The rings that this endpoint reads. They stay mapped for as long as the list is held.
  using RingList = std::shared_ptr<const std::vector<std::shared_ptr<transport::Ring>>>;
  const RingList& rings() const { return rings_; }
  // Takes in what they hold. With `then_sleep`, peers will wake us for more, and it returns whether
  // more has come meanwhile.
  bool ReadRings(bool then_sleep);

  // Returns when it is next needed.
  base::Time Tick();
  bool TakeTickRequest() { return std::exchange(wants_tick_, false); }

 private:
  void Accept();
  void PumpLender(protocol::PeerId peer);
  void PumpBorrower(std::uint64_t number);
  void OnHangUp(protocol::PeerId peer);
  void ListRings();

  const io::RunDir& run_dir_;
  io::Poller& poller_;
  protocol::Node& node_;
  memory::Staging& staging_;
  OnPeerMalformed on_malformed_;
  io::Fd listener_;
  io::Poller::Watch listener_watch_;

  std::map<protocol::PeerId, std::unique_ptr<Lender>> lenders_;
  std::uint64_t accepted_ = 0;
  std::map<std::uint64_t, std::unique_ptr<Borrower>> borrowers_;  // By the order accepted.
  std::unordered_map<protocol::PeerId, std::uint64_t> borrower_of_;
  std::map<protocol::PeerId, base::Time> hung_up_;
  RingList rings_;  // Null if there is none.
  bool rings_changed_ = false;
  bool accept_failed_ = false;
  bool wants_tick_ = false;
};

}  // namespace tensorferry::channel
