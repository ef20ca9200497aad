#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "protocol/messages.h"
#include "protocol/wire_fwd.h"

namespace tensorferry::protocol {

// One message that is being pulled.
struct LandingId {
  PeerId peer = 0;
  std::uint64_t epoch = 0;
  std::uint64_t seq = 0;
};

struct Borrowed {
  Payload payload;         // Dropping it releases the loan.
  Path path = Path::kShm;  // kInline: the segment is out of reach, so the bytes must be pulled.
};

// A ticket's tensors, to be sent in answer to a get. The host ends it with Node::Reply or
// Node::Deny.
struct Grant {
  PeerId reader = 0;
  std::uint64_t epoch = 0;
  std::uint64_t call = 0;
  std::uint64_t ticket = 0;
  Parcel parcel;  // The layout has only what was selected; the payload is the ticket's whole.
  bool partial = false;
  bool exclusive = false;
  bool counted = false;  // The ticket has a limited number of readers.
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

// All that the protocol needs from the world. No method may block, or call back into the Node.
class Host {
 public:
  virtual ~Host() = default;

  // Frames may be lost, and may overtake each other when a connection is replaced.
  virtual void Transmit(PeerId to, const pb::Frame& frame) = 0;
  virtual void TransmitChunk(PeerId to, const pb::Frame& frame, Payload bytes) = 0;

  // Whether the loan's segment is on its way to `to`. If not, call Session::Flush when it is.
  virtual bool HasPassed(PeerId to, const Loan& loan) = 0;
  // The payload of a loan, if `to` has not released it.
  virtual std::optional<Payload> FindLent(PeerId to, const Loan& loan) = 0;
  // Asks `to` to release every loan that it has not opened.
  virtual void Recall(PeerId to) = 0;

  // Opens a loan. Throws Corrupt for one outside its segment, and Expired for one that was
  // recalled.
  virtual Borrowed Borrow(PeerId from, const Loan& loan, std::uint64_t size) = 0;
  // Finds room for a message, in the order asked, and then calls Session::OnRoom or OnNoRoom.
  virtual void FindRoom(LandingId landing, std::uint64_t size, const std::string& request_id) = 0;
  // Copies a chunk to its place, and then calls Session::OnCopied.
  virtual void Copy(LandingId landing, Payload from, Payload to) = 0;

  virtual void Serve(Grant grant) = 0;

  virtual void OnPeer(const Profile& peer, PeerState state, std::string_view why) = 0;
  virtual void OnReceived(const InboundMessage& letter) = 0;
  // A message of ours was delivered, and will never be read. A `seq` of 0: which is not known.
  virtual void OnLateFailure(const EntryId& message, const Error& error) = 0;
  // A peer sent something malformed, which was refused.
  virtual void OnMalformed(const Peer& from, std::string_view why) = 0;
};

}  // namespace tensorferry::protocol
