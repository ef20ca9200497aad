#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string_view>

#include "protocol/messages.h"
#include "protocol/wire_fwd.h"

namespace tensorferry::protocol {

// The entries sent to one peer that it has not settled, kept so that they can be sent again.
class Outbox {
 public:
  struct Item {
    Post post;                                 // Unless there is a `control`.
    std::shared_ptr<const pb::Entry> control;  // Has no seq.
  };

  // Returns the entry's seq. They count from 1.
  std::uint64_t Add(Item item);

  // The next entry to send, or null. Advance moves past it.
  const Item* next() const { return sent_ < last() ? &items_[sent_ - settled_] : nullptr; }
  void Advance() { ++sent_; }
  // Goes back to send whatever follows `received`.
  void Rewind(std::uint64_t received);

  // The message `seq`, if it is still undecided.
  Post* Find(std::uint64_t seq);

  // The marker that Withdraw has left in place of the message `seq`, if it is still unsettled.
  const pb::Entry* FindWithdrawn(std::uint64_t seq) const;

  // The peer has dealt with all up to `seq`: what it has not refused is delivered.
  void Settle(std::uint64_t seq);

  // Fails every undecided message with PeerLost, and leaves a marker in its place. Should the peer
  // come back, it ignores the markers of what it has in whole, and reports the others as gaps.
  void Withdraw(const Peer& peer, std::string_view why);

  static void Decide(Post& post, const std::optional<Error>& failure);

  std::uint64_t sent() const { return sent_; }
  std::uint64_t settled() const { return settled_; }
  std::uint64_t last() const { return settled_ + items_.size(); }
  std::size_t size() const { return items_.size(); }

 private:
  std::deque<Item> items_;
  std::uint64_t settled_ = 0;
  std::uint64_t sent_ = 0;
};

// Credit between one sender and one receiver. Both keep one; the receiver's `freed` counts are
// copied to the sender's.
class Credit {
 public:
  struct Amount {
    std::uint64_t bytes = 0;
    std::uint64_t messages = 0;
  };

  // One message larger than `limit` passes when nothing else is waiting.
  bool Admits(std::uint64_t cost, std::uint64_t limit) const;

  void Take(std::uint64_t cost) { taken_ = {taken_.bytes + cost, taken_.messages + 1}; }
  // Undoes a Take whose message was never sent.
  void Refund(std::uint64_t cost) { taken_ = {taken_.bytes - cost, taken_.messages - 1}; }
  void Free(std::uint64_t cost) { freed_ = {freed_.bytes + cost, freed_.messages + 1}; }
  // False if this is no news, or cannot be true.
  bool Update(Amount freed);

  Amount freed() const { return freed_; }
  Amount waiting() const {
    return {taken_.bytes - freed_.bytes, taken_.messages - freed_.messages};
  }

 private:
  Amount taken_;
  Amount freed_;
};

}  // namespace tensorferry::protocol
