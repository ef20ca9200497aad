#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "protocol/layout.h"
#include "tensorferry/error.h"
#include "tensorferry/message.h"

// The values that the protocol moves.
namespace tensorferry::protocol {

using base::Time;

// Peer::instance.
using PeerId = std::uint64_t;

// Bytes, and whatever keeps them from being reused.
struct Payload {
  std::shared_ptr<void> keep;
  std::byte* data = nullptr;
  std::uint64_t size = 0;

  // Aligned and uninitialised, for a payload small enough to embed.
  static Payload OnHeap(std::uint64_t size);

  Payload Part(std::uint64_t offset, std::uint64_t part_size) const {
    return {keep, data + offset, part_size};
  }
};

// All of a message but its payload.
struct MessageHeader {
  std::string request_id;
  std::string key;
  std::string meta;
  Layout layout;
  std::optional<std::uint64_t> checksum;

  // The credit that the message takes.
  std::uint64_t Cost() const;
  // "a message of request 'r1' (key 'k')", for errors.
  std::string Describe() const;
  // The memory that its meta and its table take.
  std::uint64_t DescriptorBytes() const { return meta.size() + layout.footprint(); }
};

struct Parcel {
  std::shared_ptr<const MessageHeader> contents;
  Payload payload;
};

// A payload's place in one of its sender's segments, lent to one receiver.
struct Loan {
  std::uint64_t id = 0;
  std::uint64_t segment = 0;
  std::uint64_t offset = 0;
  bool exclusive = false;
};

using OnOutcome = std::function<void(const std::optional<Error>& failure)>;

// A message on its way to one receiver.
struct Post {
  Parcel parcel;  // Without a payload if that is lent: the loan holds it.
  std::optional<Loan> loan;
  Duration ttl{0};
  std::uint64_t call = 0;  // Of the Ask that it answers. Such a message takes no credit.
  OnOutcome on_outcome;    // Called exactly once.
  bool may_embed = true;   // Otherwise even a small payload is pulled.
  bool counted = false;    // It uses up one of a ticket's limited number of readers.
};

// A send that was accepted, and failed before it became a Post. Its receiver is owed a gap.
struct FailedSend {
  std::string request_id;
  std::string key;
  Error error;
  bool many = false;  // It stands for any number of sends, of any requests.
};

// One entry that we have sent.
struct EntryId {
  PeerId peer = 0;
  std::uint64_t epoch = 0;
  std::uint64_t seq = 0;

  auto operator<=>(const EntryId&) const = default;
};

// A message at its receiver, or the gap that one has left.
struct InboundMessage {
  std::shared_ptr<const Peer> sender;
  Parcel parcel;
  std::optional<Error> gap;
  Path path = Path::kInline;
  bool writable = true;

  std::uint64_t epoch = 0;  // Of our side of the session that brought it.
  std::uint64_t seq = 0;
  std::uint64_t call = 0;
  std::optional<std::uint64_t> credit;  // Still to be returned.
  Duration ttl{0};
  bool counted = false;  // As in Post.
  bool many = false;     // The gap stands for any number of messages, of unknown requests.

  // When it entered the inbox, and how many had done so by then.
  Time arrived;
  std::uint64_t serial = 0;

  // Drops all but the request and the key.
  void BecomeGap(const Error& error);
};

// A call to a ticket's owner.
struct Ask {
  enum class Verb : std::uint8_t { kGet = 1, kRenew = 2, kDrop = 3, kForget = 4 };

  Verb verb = Verb::kGet;
  std::uint64_t call = 0;
  std::uint64_t ticket = 0;  // 0: by key.
  std::string key;
  std::optional<Duration> ttl;
  std::vector<Selection> select;
  bool at_once = false;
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
};

}  // namespace tensorferry::protocol
