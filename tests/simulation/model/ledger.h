#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "protocol/parcel.h"
#include "simulation/model/memory.h"
#include "simulation/model/world.h"

// Promise 2: in order, at most once, never a silent gap, and one true outcome for each send.
namespace tensorferry::simulation {

// What was sent and what became of it, kept apart from the protocol's own counts. A message is
// known by its key, which a gap keeps too.
class Ledger {
 public:
  explicit Ledger(World& world) : world_(world) {}

  // Returns the post's `on_outcome`.
  protocol::OnOutcome OnSent(PeerId sender, PeerId receiver, const protocol::Post& post);
  void OnArrived(PeerId receiver, const protocol::Letter& letter);
  void OnTaken(PeerId receiver, const protocol::Letter& letter);
  // The receiver has discarded the request, or knows it to be cancelled.
  void OnUnwanted(PeerId receiver, const std::string& request_id);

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
    Outcome outcome = Outcome::kPending;
    bool taken = false;
    bool maybe_lost = false;  // A gap for any number of messages has been taken.
  };
  using Stream = std::vector<Record>;

  const Stream& StreamOf(PeerId sender, PeerId receiver) const;
  Record* Find(PeerId receiver, const protocol::Letter& letter);
  std::uint64_t UnwantedAt(PeerId receiver, const Record& record) const;
  bool IsAccountedFor(PeerId receiver, const Record& record) const;
  void Decide(Record& record, const std::optional<Error>& failure);
  void CheckPlace(PeerId sender, PeerId receiver, const Record& record);

  World& world_;
  std::uint64_t clock_ = 0;
  std::map<std::pair<PeerId, PeerId>, Stream> streams_;  // By sender and receiver.
  std::map<std::pair<PeerId, std::string>, std::uint64_t> unwanted_at_;
};

}  // namespace tensorferry::simulation
