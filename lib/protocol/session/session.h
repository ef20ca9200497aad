#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "protocol/host.h"
#include "protocol/messages.h"
#include "protocol/session/arrivals.h"
#include "protocol/session/outbox.h"
#include "protocol/wire_fwd.h"

namespace tensorferry::protocol {

// Why messages may have been lost.
inline constexpr std::string_view kForgotUs = "had forgotten this endpoint";
inline constexpr std::string_view kWasForgotten = "was away for so long that it had been forgotten";

// The conversation with one peer: an ordered stream of entries each way, over connections that
// may break and be replaced. The sending half is in session.cc, the receiving half in
// session_receive.cc.
class Session {
 public:
  // The Node.
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual Time now() const = 0;
    // Asks for a Tick no later than `when`.
    virtual void Arm(Time when) = 0;
    // Why a message is not wanted, if it is not.
    virtual std::optional<Error> Screen(const InboundMessage& letter) = 0;
    virtual void Deliver(InboundMessage letter) = 0;
    // A Cancel, Ask or Answer.
    virtual void Control(Session& session, const pb::Entry& entry) = 0;
    virtual void OnState(Session& session) = 0;
  };

  Session(const Profile& self, Profile peer, std::uint64_t epoch, Owner& owner, Host& host);

  const Profile& profile() const { return profile_; }
  const Peer& peer() const { return profile_.peer; }
  PeerId id() const { return profile_.peer.instance; }
  std::uint64_t epoch() const { return epoch_; }
  PeerState state() const { return state_; }
  const std::string& why() const { return why_; }  // It is lost or gone: "has closed".
  Time last_heard() const { return last_heard_; }
  Duration ping_interval() const { return ping_interval_; }

  // For messages to the peer. Take it before staging, and Refund it if the Post is never made.
  Credit& credit() { return sending_credit_; }
  const Credit& credit() const { return sending_credit_; }
  // Returns the entry's seq.
  std::uint64_t Send(Post post);
  // Takes one message of credit, whether or not there is any.
  void Send(const FailedSend& failed);
  void Send(pb::Entry control);
  // Asks the peer not to delay its next status, since someone here is waiting for it.
  void RequestAck();
  bool has_unsettled() const { return outbox_.size() != 0; }
  // Sends whatever is queued and can go.
  void Flush();

  // A new connection: whatever was in flight on the last may be lost.
  void Reconnected();
  // Whether the frame shows that the peer has forgotten this session and started another.
  bool IsSupersededBy(const pb::Frame& frame) const;
  // Returns whether it brought an entry, an acknowledgement or credit.
  bool Receive(pb::Frame& frame, const Payload& chunk);

  bool IsPulling(std::uint64_t seq) const { return arrivals_.IsPulling(seq); }
  void OnRoom(std::uint64_t seq, Payload room);
  void OnNoRoom(std::uint64_t seq, const Error& error);
  void OnCopied(std::uint64_t seq, std::uint64_t size);
  // Stops pulling whatever Owner::Screen no longer wants.
  void Rescreen();

  // A message has left the inbox.
  void ReturnCredit(std::uint64_t cost);
  // Tells the peer that a message that was delivered will never be read.
  void ReportUnread(std::uint64_t seq, const Error& error);
  // Messages of an earlier session may be missing. A gap says so before this one delivers any.
  void SuspectLoss(std::string_view why) { suspicion_ = why; }
  // Whether a later session with this peer has to suspect that.
  bool MayMissMessages() const { return peer_epoch_ != 0 || !suspicion_.empty(); }

  // Pings, sends a delayed status and notices silence. Returns when it is next needed.
  Time Tick();
  // This process was stopped or starved for `pause`, which is not the peer's silence.
  void DiscountPause(Duration pause);
  // Takes in nothing more, and tells the peer. It is gone once the peer has answered.
  void SayBye();
  // Fails all that is in flight. `state` is kLost or kGone.
  void End(PeerState state, std::string why);

 private:
  void Stamp(pb::Frame& frame) const;
  void Transmit(pb::Frame& frame);
  void SendStatus();
  void ScheduleStatus();
  void ServePull(Arrivals::Range range);

  bool Agree(const pb::Frame& frame);
  bool ReceiveStatus(const pb::Status& status);
  void ReceiveBye(const pb::Bye& bye);
  void ReceiveEntry(pb::Entry& entry);
  void ReceivePost(std::uint64_t seq, pb::Post& post);
  void ReceiveWithdrawn(const pb::Entry& entry);
  void ReceiveVerdict(const pb::Entry& entry);
  void ReceiveChunk(const pb::Frame& frame, const Payload& bytes);
  InboundMessage NewLetter(std::uint64_t seq, std::uint64_t call, std::uint64_t cost);
  bool OpenPayload(pb::Post& post, InboundMessage& letter);
  Error Unreceived(const InboundMessage& letter, ErrorCode code, std::string_view why) const;
  // Puts a gap in the inbox that stands for any number of messages, of unknown requests.
  void ReportUnknownLoss(std::string_view why);
  void AbortPull(std::uint64_t seq, ErrorCode code, std::string_view why);
  void Advance();

  const Profile& self_;
  const Profile profile_;
  const std::shared_ptr<const Peer> shared_peer_;
  const std::uint64_t epoch_;
  const Duration ping_interval_;
  Owner& owner_;
  Host& host_;

  PeerState state_ = PeerState::kOpening;
  std::string why_;
  std::uint64_t peer_epoch_ = 0;
  bool agreed_ = false;
  bool said_bye_ = false;
  std::string suspicion_;  // Counts only until the session is agreed.
  Time last_heard_;
  Time last_ping_;

  Outbox outbox_;
  Credit sending_credit_;
  std::uint64_t last_message_ = 0;  // These two go with a Bye.
  std::uint64_t last_late_verdict_ = 0;
  bool hurry_ = false;    // Goes with the next status.
  bool hurried_ = false;  // And nothing has changed since.

  Arrivals arrivals_;
  Credit receiving_credit_;
  std::uint64_t received_ = 0;
  std::uint64_t last_refusal_ = 0;
  bool resend_ = false;                           // Goes with the next status.
  std::optional<std::uint64_t> asked_to_resend_;  // After which entry, since the last ping.
  bool peer_is_waiting_ = false;
  Time status_due_ = base::kNever;
  Time pulls_stall_ = base::kNever;
};

}  // namespace tensorferry::protocol
