#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "protocol/messages.h"
#include "simulation/model/memory.h"
#include "simulation/model/world.h"

// Promise 2: in order, at most once, never a silent gap, and one true outcome for each send.
namespace tensorferry::simulation {

// What was sent and what became of it, kept apart from the protocol's own counts. A message is
// known by its key, which a gap keeps too.
class Ledger {
 public:
  explicit Ledger(World& world) : world_(world) {}

  // Returns the message's `on_outcome`.
  protocol::OnOutcome OnSent(PeerId sender, PeerId receiver,
                             const protocol::OutboundMessage& message);
  void OnPosted(PeerId sender, const protocol::EntryId& entry);
  // A send that its caller was told had been accepted will never be posted.
  void OnFailed(PeerId sender, PeerId receiver, const protocol::MessageHeader& header);
  void OnArrived(PeerId receiver, const protocol::InboundMessage& message);
  void OnTaken(PeerId receiver, const protocol::InboundMessage& message);
  // The receiver has discarded the request, or knows it to be cancelled.
  void OnUnwanted(PeerId receiver, const std::string& request_id);

  // The receiver has lost any number of some sender's messages, and names requests for `ttl`.
  void OnUnknownLoss(PeerId receiver, Duration ttl);

  // A receiver that closes must tell each sender that hears its goodbye what it has left unread.
  void OnClosing(PeerId receiver);
  void OnLateFailure(PeerId sender, const protocol::EntryId& entry);
  void OnGoodbye(PeerId sender, PeerId receiver, std::uint64_t epoch);

  bool AllDecided(PeerId sender) const;
  // Whether the receiver has seen each message, or its gap, or has no right to either.
  bool AllAccountedFor(PeerId sender, PeerId receiver) const;
  bool LastWasDelivered(PeerId sender, PeerId receiver) const;

 private:
  enum class Outcome : std::uint8_t { kPending, kDelivered, kRefused, kUnknown };

  // The `_at` fields are readings of `clock_`, and 0 for never.
  struct Record {
    std::string request_id;
    std::string key;
    Duration ttl{0};
    std::uint64_t sent_at = 0;
    std::uint64_t arrived_at = 0;
    Time expires;
    protocol::EntryId entry;
    bool unread_and_unreported = false;
    Outcome outcome = Outcome::kPending;
    bool taken = false;
    bool maybe_lost = false;  // A gap for any number of messages has been taken.
  };
  using Stream = std::vector<Record>;

  const Stream& StreamOf(PeerId sender, PeerId receiver) const;
  Record* Find(PeerId receiver, const protocol::InboundMessage& message);
  std::uint64_t UnwantedAt(PeerId receiver, const Record& record) const;
  bool IsAccountedFor(PeerId receiver, const Record& record) const;
  void Decide(Record& record, const std::optional<Error>& failure);
  void CheckPlace(PeerId sender, PeerId receiver, const Record& record, Time arrived);

  World& world_;
  std::uint64_t clock_ = 0;
  std::map<std::pair<PeerId, PeerId>, Stream> streams_;  // By sender and receiver.
  std::map<std::pair<PeerId, std::string>, std::uint64_t> unwanted_at_;
  // By receiver: the reading of `clock_` at each unknown loss, and when it is forgotten.
  std::map<PeerId, std::map<std::uint64_t, Time>> unknown_losses_;
};

}  // namespace tensorferry::simulation
