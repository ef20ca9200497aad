#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "endpoint/peers/destination.h"
#include "protocol/messages.h"

namespace tensorferry::internal {

// Keeps the accepted sends to each receiver in the order of their calls. Each send has a turn. A
// non-blocking one holds its turn until it is posted, and one that fails leaves a gap in its turn,
// which waits here until the receiver can take it. Every method needs a section.
class SendOrder {
 public:
  explicit SendOrder(Engine& engine) : engine_(engine) {}

  // A turn after all so far. Later ones wait for it only where it is held.
  std::uint64_t NextTurn() { return ++last_turn_; }

  void Hold(std::uint64_t turn, const Destination& to,
            std::shared_ptr<const protocol::MessageHeader> contents);
  void Release(std::uint64_t turn, const Destination& to);
  // Whether every earlier turn has been released. One peer can be named in several ways, and which
  // are the same shows only as they connect. So this asks afresh each time.
  bool HasCome(std::uint64_t turn, const Destination& to) const;

  // Notes that a send which was accepted will never be posted to `to`.
  void OweGap(std::uint64_t turn, const Destination& to, const protocol::MessageHeader& contents,
              const Error& error);
  // When that last happened, if the gap is still owed.
  base::Time LastFailure(const Destination& to) const;
  // Sends the gaps that can go. The engine calls it before any waiting send looks again, so that
  // none can overtake a gap.
  void SendGaps() {
    if (!owed_.empty()) SendOwedGaps(false);
  }
  // For a goodbye: turns every held turn into a gap, and sends all, with or without credit.
  void GiveUp(const Error& error);

  std::size_t held() const { return held_; }
  std::uint64_t held_descriptor_bytes() const { return held_descriptor_bytes_; }

 private:
  struct Held {
    Destination to;
    std::map<std::uint64_t, std::shared_ptr<const protocol::MessageHeader>> turns;
  };
  struct Owed {
    Destination to;
    std::map<std::uint64_t, protocol::FailedSend> gaps;  // By turn.
    base::Time last_failure;
  };

  bool IsHeldBetween(const std::string& key, std::uint64_t after, std::uint64_t before) const;
  void ForgetOldestReceiver();
  void SendOwedGaps(bool closing);

  Engine& engine_;
  std::uint64_t last_turn_ = 0;
  std::size_t held_ = 0;
  std::uint64_t held_descriptor_bytes_ = 0;
  std::size_t owed_gaps_ = 0;
  // These three are by Destination::Key.
  std::map<std::string, Held> queues_;
  std::map<std::string, Owed> owed_;
  std::set<std::string> maybe_reachable_;  // The others wait for a peer to connect or to return.
  std::uint64_t seen_peer_events_ = 0;
};

}  // namespace tensorferry::internal
