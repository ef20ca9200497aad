#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "protocol/batch.h"
#include "protocol/messages.h"
#include "protocol/session/bursts.h"
#include "protocol/topic.h"
#include "protocol/wire_fwd.h"

// All that the protocol needs from the world. No method here may block, or call the protocol back.
namespace tensorferry::protocol {

// A ticket's tensors, to be sent in answer to a get. The host passes it to TicketReplies.
struct Grant {
  PeerId reader = 0;
  std::uint64_t epoch = 0;
  std::uint64_t call = 0;
  std::uint64_t ticket = 0;
  std::shared_ptr<const MessageHeader> header;  // Its layout has only what was selected.
  Region payload;                               // The whole ticket's.
  std::vector<TensorCut> cuts;  // What must still be cut from the rows in the layout.
  bool partial = false;
  bool exclusive = false;
  bool counted = false;  // The ticket has a limited number of readers.
  bool replaceable = false;
};

enum class PeerState : std::uint8_t {
  kOpening,  // The two sides have yet to agree on the session.
  kUp,
  kLost,  // Silent for peer_timeout. It may come back.
  kGone,  // Dead, closed or forgotten.
};

// Why a peer is gone, when that is no fault.
inline constexpr std::string_view kHasClosed = "has closed";
inline constexpr std::string_view kWeClosed = "had not answered when this endpoint closed";

class Host {
 public:
  virtual ~Host() = default;

  // Frames may be lost, and may overtake each other when a connection is replaced. `bytes` is the
  // frame's second part, or null.
  virtual void Transmit(PeerId to, const pb::Frame& frame, const Region* bytes) = 0;
  virtual void Transmit(PeerId to, const Batch& batch) = 0;
  virtual void Serve(Grant grant) = 0;
  // What a caller may be waiting for has happened.
  virtual void Wake(const Topic& topic) = 0;
  // The same for every topic that a message or gap in the inbox belongs to.
  virtual void WakeReceivers(const InboundMessage& message) = 0;

  virtual void OnPeer(const Profile& peer, PeerState state, std::string_view why) = 0;
  virtual void OnReceived(const InboundMessage& message) = 0;
  // A message of ours was delivered, and will never be read. A `seq` of 0: which is not known.
  virtual void OnLateFailure(const EntryId& message, const Error& error) = 0;
  // A peer sent something malformed, which was refused.
  virtual void OnMalformed(PeerId from, std::string_view why) = 0;
};

// An offer as its receiver sees it.
struct ReceivedOffer {
  EntryId id;
  std::string_view channel;
  std::string_view descriptor;
  std::uint64_t size = 0;
  std::string_view request_id;
  bool answers_get = false;
};

// Another channel's offer of the same payload.
struct BackupOffer {
  std::string channel;
  std::string descriptor;
};

struct OpenedOffer {
  // The payload, if it is `here`. Otherwise only its `keep` counts, which is held during the fetch.
  Region payload;
  Path path{};
  bool here = false;
  bool writable = true;
  // If the offer's own channel cannot take it after all: why, as a label of path_fallbacks_total.
  std::string_view fallback_reason;
  std::shared_ptr<const BackupOffer> backup;
};

struct FetchResult {
  Region payload;
  Path path{};
  bool needs_confirmation = false;
  std::optional<Error> failure;
};

// The ways in which payloads travel. The protocol knows none of them by name.
class Channels {
 public:
  virtual ~Channels() = default;

  // Throws the error that the message's gap must have.
  virtual OpenedOffer Open(const ReceivedOffer& offer) = 0;
  // Brings a payload that is not here, and later calls Session::OnFetched.
  virtual void Fetch(const ReceivedOffer& offer, OpenedOffer opened, TargetPlan plan) = 0;
  // After this, OnFetched is not called for that offer.
  virtual void Abort(const EntryId& offer) = 0;
  // Whether its fetch has yet to be given a target.
  virtual bool LacksRoom(const EntryId& offer) const = 0;

  virtual void OnFrame(const EntryId& offer, const pb::ChannelFrame& frame,
                       const Region& bytes) = 0;
  // Frames to and from the peer may have been lost with a connection.
  virtual void OnReconnect(PeerId peer) = 0;
  // Every offer to the peer is about to be revoked.
  virtual void OnRevoke(PeerId peer) = 0;
};

// What the parts of one Node share.
struct Context {
  // Asks for a tick no later than `when`.
  void TickBy(Time when) { next_tick = std::min(next_tick, when); }

  const Profile& self;
  const Duration ttl;  // How long requests and ended keys are remembered.
  Host& host;
  Channels& channels;
  Time now;  // The host sets it before each batch of calls.
  Time next_tick = base::kNever;
  Time statuses_due;  // Delayed statuses leave together, so that many peers need few ticks.
  Bursts bursts;
  HeaderRecycler received_headers;
  Batch outgoing_batch;  // Only for its memory.
};

}  // namespace tensorferry::protocol
