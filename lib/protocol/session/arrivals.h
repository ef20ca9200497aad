#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "protocol/messages.h"

namespace tensorferry::protocol {

// One peer's messages between their descriptors' arrival and the inbox. They leave in order, so
// each waits here until it and all before it have their whole payloads.
class Arrivals {
 public:
  struct Range {
    std::uint64_t seq = 0;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
  };

  // With `pull`, the letter's payload is still to come.
  void Add(InboundMessage letter, bool pull);
  // The oldest letter, if it is complete.
  std::optional<InboundMessage> Pop();
  // The seq of the oldest letter.
  std::optional<std::uint64_t> front() const;

  bool IsPulling(std::uint64_t seq) const { return landings_.contains(seq); }
  void SetRoom(std::uint64_t seq, Payload room);

  // The chunks to ask for now. Their bytes in flight, and waiting to be copied, are bounded.
  std::vector<Range> NextPulls();
  // Whether a chunk that was asked for has not come.
  bool awaiting_chunks() const;
  // Forgets those, so that NextPulls asks again.
  void RestartPulls();

  // Where a chunk belongs. std::nullopt unless it is the next one of its message. If it has
  // overtaken that one, NextPulls asks for both again.
  std::optional<Payload> Accept(Range chunk);
  void Copied(std::uint64_t seq, std::uint64_t size);

  // Turns each incomplete letter for which `reason` gives an error into a gap.
  void Abort(const std::function<std::optional<Error>(const InboundMessage&)>& reason);
  void Abort(std::uint64_t seq, const Error& error);

 private:
  // copied <= arrived <= asked <= the payload's size.
  struct Landing {
    InboundMessage* letter = nullptr;  // In `letters_`, which moves nothing.
    std::uint64_t asked = 0;
    std::uint64_t arrived = 0;
    std::uint64_t copied = 0;
    std::optional<std::uint64_t> overtaken_at;  // The value of `arrived` when that last happened.
    std::shared_ptr<void> loan;  // One that could not be opened keeps the sender's copy.
  };

  std::deque<InboundMessage> letters_;
  std::map<std::uint64_t, Landing> landings_;
};

}  // namespace tensorferry::protocol
