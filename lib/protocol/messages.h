#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/recycler.h"
#include "protocol/layout.h"
#include "protocol/limits.h"
#include "protocol/payload.h"
#include "protocol/target_plan.h"
#include "tensorferry/error.h"
#include "tensorferry/message.h"

// The values that the protocol moves.
namespace tensorferry::protocol {

using base::Time;

// Peer::instance.
using PeerId = std::uint64_t;

// All of a message but its payload.
struct MessageHeader {
  std::string request_id;
  std::string key;
  std::string meta;
  Layout layout;
  std::optional<std::uint64_t> checksum;

  // The credit that the message takes. A table of usual size is bounded by the count of messages,
  // and is free so that an inbox of 64 MiB takes four messages of 16 MiB.
  std::uint64_t Cost() const {
    const std::uint64_t table = layout.footprint();
    return layout.end() + meta.size() + (table > kUsualTableBytes ? table : 0);
  }
  // "a message of request 'r1' (key 'k')", for errors.
  std::string Describe() const;
  // The memory that its meta and its table take.
  std::uint64_t DescriptorBytes() const { return meta.size() + layout.footprint(); }
};

// Makes small headers in the memory of earlier ones.
class HeaderRecycler {
 public:
  std::shared_ptr<MessageHeader> Make(std::string_view request_id, std::string_view key,
                                      std::string_view meta, const Layout& layout);

 private:
  base::Recycler<MessageHeader> headers_{kMiB};
};

struct StagedMessage {
  std::shared_ptr<const MessageHeader> header;
  Region payload;
};

using OnOutcome = std::function<void(const std::optional<Error>& failure)>;

// A message on its way to one receiver.
struct OutboundMessage {
  std::shared_ptr<const MessageHeader> header;
  std::shared_ptr<Offer> offer;
  Duration ttl{0};
  std::uint64_t call = 0;     // Of the TicketRequest that it answers. Then it takes no credit.
  OnOutcome on_outcome;       // Called exactly once.
  bool counted = false;       // It uses up one of a ticket's limited number of readers.
  std::uint64_t commits = 0;  // The seq under which `offer` went ahead of it, if it did.
  bool replaceable = false;   // Its ticket's put replaces.
};

// A send that was accepted, and failed before it had a descriptor. Its receiver is owed a gap.
struct FailedSend {
  std::string request_id;
  std::string key;
  Error error;
  bool many = false;  // It stands for any number of sends, of any requests.
};

// One entry of a session, sent or received.
struct EntryId {
  PeerId peer = 0;
  std::uint64_t epoch = 0;  // Of our side of the session.
  std::uint64_t seq = 0;

  auto operator<=>(const EntryId&) const = default;
};

// A message at its receiver, or the gap that one has left.
struct InboundMessage {
  std::shared_ptr<const Peer> sender;
  std::shared_ptr<const MessageHeader> header;
  Region payload;
  std::optional<Error> gap;
  Path path{};
  bool writable = true;

  std::uint64_t epoch = 0;  // Of our side of the session that brought it.
  std::uint64_t seq = 0;
  std::uint64_t call = 0;
  std::optional<std::uint64_t> credit;  // Still to be returned.
  Duration ttl{0};
  bool counted = false;      // As in OutboundMessage.
  bool many = false;         // The gap stands for any number of messages, of unknown requests.
  bool replaceable = false;  // As in OutboundMessage.

  // When it entered the inbox, and how many had done so by then.
  Time arrived;
  std::uint64_t serial = 0;

  // Drops all but the request and the key.
  void BecomeGap(const Error& error);
};

// A call to a ticket's owner.
struct TicketRequest {
  enum class Verb : std::uint8_t { kGet = 1, kRenew = 2, kDrop = 3, kForget = 4 };

  Verb verb = Verb::kGet;
  std::uint64_t call = 0;
  std::uint64_t ticket = 0;  // 0: by key.
  std::string key;
  std::optional<Duration> ttl;
  std::vector<Selection> select;
  bool at_once = false;
  // A name and its FormOf, for each tensor that the caller has a target for. The owner refuses a
  // get that they do not fit, so that it takes no reader's place.
  std::vector<std::pair<std::string, std::string>> targets;
  // Only the caller's side knows these two.
  bool wants_arrivals = false;
  std::weak_ptr<const LentTargets> lent_targets;
};

// The answer to a get while it is being fetched.
struct Arrival {
  std::shared_ptr<const MessageHeader> header;
  Region payload;
  std::uint64_t size = 0;  // So many bytes from its start are there.
};

class PathSet {
 public:
  PathSet() = default;
  explicit PathSet(std::uint32_t bits) : bits_(bits) {}

  std::uint32_t bits() const { return bits_; }
  bool Has(Path path) const { return (bits_ & Bit(path)) != 0; }
  PathSet With(Path path) const { return PathSet(bits_ | Bit(path)); }
  PathSet operator&(PathSet other) const { return PathSet(bits_ & other.bits_); }

 private:
  static std::uint32_t Bit(Path path) { return 1U << static_cast<unsigned>(path); }

  std::uint32_t bits_ = 0;
};

// Who an endpoint is, and the terms on which it talks.
struct Profile {
  Peer peer;
  std::uint64_t inbox_max = 0;
  PathSet paths;
  bool checksum = false;
  Duration peer_timeout{0};
  bool ring = false;
  bool gives_room_in_order = false;                          // It cannot spill to a file.
  std::map<std::string, std::string, std::less<>> channels;  // The advertisement of each, by name.
};

}  // namespace tensorferry::protocol
