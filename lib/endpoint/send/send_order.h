#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "endpoint/peers/peer_finder.h"
#include "endpoint/send/held_sends.h"
#include "protocol/request_table.h"

namespace tensorferry::internal {

// Keeps the accepted sends to each receiver in the order of their calls, so that each can see what
// is ahead of it. Each send has a position.
// A non-blocking one holds its position until its descriptor goes, and one that fails leaves a gap
// there, which waits here until the receiver can take it. It needs the endpoint's lock.
class SendOrder {
 public:
  SendOrder(const EndpointState& state, PeerFinder& finder, const PeerTable& peers,
            const protocol::SessionTable& sessions, protocol::RequestTable& requests)
      : state_(state), finder_(finder), peers_(peers), sessions_(sessions), requests_(requests) {}

  // A position after all so far. Later ones wait for it only where it is held.
  std::uint64_t NextPosition() { return ++last_position_; }

  void Hold(std::uint64_t position, const Destination& to, HeldSends::Send send);
  // These three do nothing for a position that is not held.
  void OnCredit(std::uint64_t position, const Destination& to);
  void OnRoom(std::uint64_t position, const Destination& to);
  void Release(std::uint64_t position, const Destination& to);
  // The earlier positions that are held. One peer can be named in several ways, and which are the
  // same shows only as they connect. So this asks afresh each time.
  HeldSends::Ahead AheadOf(std::uint64_t position, const Destination& to,
                           const std::string& request_id) const;
  // Whether an earlier gap has yet to go. Nothing may pass one.
  bool IsBehindGap(std::uint64_t position, const Destination& to) const;

  // Notes that a send which was accepted will never reach `to`.
  void OweGap(std::uint64_t position, const Destination& to, const protocol::MessageHeader& header,
              const Error& error);
  // When that last happened, if the gap is still owed.
  base::Time LastFailure(const Destination& to) const;
  // Sends the gaps that can go, and looks for the receivers of the others. Returns when it is next
  // needed. The engine calls it before any waiting send looks again.
  base::Time Advance() { return owed_.empty() ? base::kNever : SendOrDial(); }
  // For a goodbye: turns every held position into a gap, and sends all, with or without credit.
  // Returns whether there was any.
  bool GiveUp(const Error& error);

  bool owes_gaps() const { return !owed_.empty(); }
  // Whether a new send could have to wait for an earlier one, or for its gap.
  bool has_any_ahead() const { return !queues_.empty() || !maybe_reachable_.empty(); }
  std::size_t held() const { return held_; }
  std::uint64_t held_descriptor_bytes() const { return held_descriptor_bytes_; }

 private:
  struct Held {
    Destination to;
    HeldSends sends;
  };
  struct Owed {
    Destination to;
    std::map<std::uint64_t, protocol::FailedSend> gaps;  // By position.
    base::Time last_failure;
  };

  HeldSends* Find(const Destination& to);
  bool IsHeldBetween(const std::string& key, std::uint64_t after, std::uint64_t before) const;
  void Forget(const std::string& key);
  base::Time SendOrDial();
  bool SendOwedGaps(bool closing);
  void DialOwedReceivers();

  const EndpointState& state_;
  PeerFinder& finder_;
  const PeerTable& peers_;
  const protocol::SessionTable& sessions_;
  protocol::RequestTable& requests_;

  std::uint64_t last_position_ = 0;
  std::size_t held_ = 0;
  std::uint64_t held_descriptor_bytes_ = 0;
  std::size_t owed_gaps_ = 0;
  // These four are by Destination::Key.
  std::map<std::string, Held> queues_;
  std::map<std::string, Owed> owed_;
  std::set<std::string> maybe_reachable_;  // The others wait for a peer to connect or to return.
  std::string last_dialled_;
  std::uint64_t seen_peer_events_ = 0;
  base::Time next_dial_ = base::kNever;
};

}  // namespace tensorferry::internal
