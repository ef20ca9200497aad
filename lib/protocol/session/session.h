#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "protocol/host.h"
#include "protocol/session/inbound_stream.h"
#include "protocol/session/outbox.h"

namespace tensorferry::protocol {

// Why messages may have been lost.
inline constexpr std::string_view kForgotUs = "had forgotten this endpoint";
inline constexpr std::string_view kWasForgotten = "was away for so long that it had been forgotten";

// How often two peers ping each other.
Duration PingInterval(const Profile& self, const Profile& peer);

// The conversation with one peer, over connections that may break and be replaced. It agrees on
// epochs, exchanges statuses, and decides whether the peer is there. Entries are left to its two
// halves.
class Session : private Outbox::Writer {
 public:
  class Listener : public InboundStream::Listener {
   public:
    // A cancel, or a ticket's request or reply.
    virtual void OnControl(Session& session, const pb::Entry& entry) = 0;
    virtual void OnState(Session& session) = 0;
  };

  Session(Context& context, Profile peer, std::uint64_t epoch, Listener& listener);

  const Profile& profile() const { return profile_; }
  const Peer& peer() const { return profile_.peer; }
  PeerId id() const { return profile_.peer.instance; }
  std::uint64_t epoch() const { return epoch_; }
  PeerState state() const { return state_; }
  const std::string& why() const { return why_; }  // It is lost or gone: "has closed".
  Time last_heard() const { return last_heard_; }
  Duration ping_interval() const { return ping_interval_; }

  Outbox& outbox() { return outbox_; }
  const Outbox& outbox() const { return outbox_; }
  // Asks the peer not to delay its next status, since someone here is waiting for it.
  void RequestAck();
  void SendChannelFrame(std::string_view channel, std::uint64_t seq, std::string body,
                        const Region* bytes);

  // A new connection: whatever was in flight on the last may be lost.
  void Reconnected();
  // Whether the frame shows that the peer has forgotten this session and started another.
  bool IsSupersededBy(const FrameHead& head) const { return agreed_ && head.epoch > peer_epoch_; }
  void Receive(const FrameHead& head, pb::Frame& frame, const Region& bytes);
  void Receive(const Batch& batch);

  // The first `size` bytes of a fetch are in `payload`.
  void OnArrival(std::uint64_t seq, const Region& payload, std::uint64_t size) {
    inbound_.OnArrival(seq, payload, size);
  }
  void OnFetched(std::uint64_t seq, FetchResult result);
  // Stops fetching whatever the listener no longer wants.
  void AbortUnwanted();
  // A message has left the inbox.
  void ReturnCredit(std::uint64_t cost);

  // Messages of an earlier session may be missing. A gap says so before this one delivers any.
  void SuspectLoss(std::string_view why) { suspicion_ = why; }
  // Whether a later session with this peer has to suspect that.
  bool MayMissMessages() const { return peer_epoch_ != 0 || !suspicion_.empty(); }

  // Pings, sends a delayed status and notices silence. `pause` is how long this process has been
  // stopped or starved, which is not the peer's silence.
  void Tick(Duration pause);
  // Takes in nothing more, and tells the peer. It is gone once the peer has answered.
  void SayBye();
  // Fails all that is in flight. `state` is kLost or kGone.
  void End(PeerState state, std::string why);

 private:
  bool IsUp() const override { return state_ == PeerState::kUp; }
  void Transmit(pb::Frame& frame) override;
  void Transmit(Batch& batch) override;
  void FillHead(FrameHead& head);
  void SendStatus();
  void ScheduleStatus();
  void DeliverComplete();

  bool Agree(const FrameHead& head);
  bool Accept(const FrameHead& head);
  void ReceiveStatus(const Status& status);
  void ReceiveEntry(pb::Entry& entry);
  void ReceiveRejection(const pb::Rejection& rejection);
  void ReceiveBye(const pb::Bye& bye);

  Context& context_;
  const Profile profile_;
  const std::uint64_t epoch_;
  const Duration ping_interval_;
  Listener& listener_;
  Outbox outbox_{context_, *this, profile_.inbox_max};
  InboundStream inbound_{context_, profile_.peer, epoch_, outbox_, listener_};

  PeerState state_ = PeerState::kOpening;
  std::string why_;
  std::uint64_t peer_epoch_ = 0;
  bool agreed_ = false;
  bool said_bye_ = false;
  std::string suspicion_;  // Counts only until the session is agreed.
  Time last_heard_;
  Time last_ping_;

  bool urgent_ = false;  // These two go with the next status.
  bool resend_ = false;
  // Our last message when we last asked for an acknowledgement, if none has come since.
  std::optional<std::uint64_t> ack_requested_after_;
  std::optional<std::uint64_t> resend_requested_after_;  // Which entry, since the last ping.
  bool peer_is_waiting_ = false;
  Time status_due_ = base::kNever;
};

}  // namespace tensorferry::protocol
