#include "protocol/session/session.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/hot_path.h"
#include "base/text.h"
#include "protocol/codec.h"
#include "protocol/limits.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {
namespace {

// A status that nobody waits for is held up to this long, to ride on a reply or to cover more
// messages.
constexpr Duration kStatusDelay = std::chrono::milliseconds(2);

// Our messages, and a few control entries for each message of either side.
constexpr std::size_t kMaxUnacknowledged = 8 * kMaxWaitingMessages;

}  // namespace

Duration PingInterval(const Profile& self, const Profile& peer) {
  return std::clamp<Duration>(std::min(self.peer_timeout, peer.peer_timeout) / 8,
                              std::chrono::milliseconds(5), std::chrono::seconds(5));
}

Session::Session(Context& context, Profile peer, std::uint64_t epoch, Listener& listener)
    : context_(context),
      profile_(std::move(peer)),
      epoch_(epoch),
      ping_interval_(PingInterval(context.self, profile_)),
      listener_(listener),
      last_heard_(context.now),
      last_ping_(context.now) {
  context_.TickBy(last_ping_ + ping_interval_);
}

void Session::FillHead(FrameHead& head) {
  head.epoch = epoch_;
  head.peer_epoch = peer_epoch_;
  outbox_.FillStatus(head.status);
  inbound_.FillStatus(head.status);
  head.status.resend = std::exchange(resend_, false);
  if (std::exchange(urgent_, false)) head.status.urgent = true;
  if (std::exchange(status_due_, base::kNever) != base::kNever) peer_is_waiting_ = false;
}

void Session::Transmit(pb::Frame& frame) {
  FrameHead head;
  FillHead(head);
  Encode(head, frame);
  context_.host.Transmit(id(), frame, nullptr);
}

void Session::Transmit(Batch& batch) {
  FillHead(batch.head);
  context_.host.Transmit(id(), batch);
}

TF_RARE_PATH void Session::SendStatus() {
  pb::Frame frame;
  if (said_bye_) outbox_.FillBye(*frame.mutable_bye());
  Transmit(frame);
}

void Session::ScheduleStatus() {
  if (!IsUp()) return;
  if (status_due_ == base::kNever) {
    if (context_.statuses_due <= context_.now) context_.statuses_due = context_.now + kStatusDelay;
    status_due_ = context_.statuses_due;
    if (!peer_is_waiting_) context_.TickBy(status_due_);
  }
  if (peer_is_waiting_) SendStatus();
}

void Session::RequestAck() {
  if (!IsUp() || ack_requested_after_ == outbox_.last_message()) return;
  ack_requested_after_ = outbox_.last_message();
  outbox_.Flush();
  urgent_ = true;
  SendStatus();
}

void Session::SendChannelFrame(std::string_view channel, std::uint64_t seq, std::string body,
                               const Region* bytes) {
  if (!IsUp()) return;
  pb::Frame frame;
  pb::ChannelFrame& out = *frame.mutable_channel();
  out.mutable_channel()->assign(channel);
  out.set_seq(seq);
  out.set_body(std::move(body));
  if (bytes == nullptr) return Transmit(frame);
  // No status: on their own connection, these overtake entries, which would look like a loss.
  out.set_has_bytes(true);
  frame.set_epoch(epoch_);
  frame.set_peer_epoch(peer_epoch_);
  context_.host.Transmit(id(), frame, bytes);
}

void Session::Reconnected() {
  resend_ = true;
  ack_requested_after_.reset();
  SendStatus();
  context_.channels.OnReconnect(id());
}

// Whether the frame belongs to this session, on both sides. If the peer does not know our side
// yet, tells it.
bool Session::Agree(const FrameHead& head) {
  if (head.epoch == 0 || head.epoch < peer_epoch_) return false;
  const bool of_forgotten_session = head.peer_epoch != 0 && head.peer_epoch != epoch_;
  if (!of_forgotten_session) {
    // Its earlier side may have been up and sending, though nothing of that got here.
    if (peer_epoch_ != 0 && peer_epoch_ != head.epoch) SuspectLoss(kForgotUs);
    peer_epoch_ = head.epoch;
  } else if (head.status.sent != 0) {
    SuspectLoss(kWasForgotten);
  }
  if (head.peer_epoch == epoch_) return true;
  SendStatus();
  return false;
}

// Whether the frame counts. If it does, the session is up.
bool Session::Accept(const FrameHead& head) {
  if (state_ == PeerState::kGone || !Agree(head)) return false;
  last_heard_ = context_.now;
  if (IsUp()) return true;
  if (!std::exchange(agreed_, true) && !suspicion_.empty()) inbound_.ReportUnknownLoss(suspicion_);
  state_ = PeerState::kUp;
  context_.TickBy(last_heard_);
  listener_.OnState(*this);
  Reconnected();
  outbox_.Flush();
  return true;
}

void Session::Receive(const FrameHead& head, pb::Frame& frame, const Region& bytes) {
  if (!Accept(head)) return;
  if (frame.has_entry()) {
    ReceiveEntry(*frame.mutable_entry());
    context_.host.Wake({Topic::Kind::kProgress});
  }
  if (frame.has_channel()) {
    context_.channels.OnFrame({id(), epoch_, frame.channel().seq()}, frame.channel(), bytes);
    if (frame.channel().has_bytes()) return;
  }
  ReceiveStatus(head.status);
  if (frame.has_bye()) ReceiveBye(frame.bye());
}

void Session::Receive(const Batch& batch) {
  if (!Accept(batch.head)) return;
  if (!said_bye_) {
    inbound_.Receive(batch);
    DeliverComplete();
  }
  ReceiveStatus(batch.head.status);
}

void Session::ReceiveStatus(const Status& status) {
  if (status.acknowledged > outbox_.last())
    return context_.host.OnMalformed(id(), "it acknowledged what was never sent");
  const std::uint64_t received = inbound_.received();
  if (outbox_.OnStatus(status, received)) {
    ack_requested_after_.reset();
    context_.host.Wake({Topic::Kind::kProgress});
  }

  peer_is_waiting_ = peer_is_waiting_ || status.urgent;
  if (status.sent > received && resend_requested_after_ != received && !said_bye_) {
    resend_requested_after_ = received;
    resend_ = true;
    SendStatus();
  } else if (peer_is_waiting_ && status_due_ != base::kNever) {
    SendStatus();
  }
}

void Session::ReceiveEntry(pb::Entry& entry) {
  // Anything but the next entry is a repeat, or follows a loss and will come again.
  if (entry.seq() != inbound_.received() + 1) return;
  const bool is_answer =
      entry.has_rejection() || entry.has_overtaken() || entry.body_case() == pb::Entry::kDelivered;
  if (said_bye_ && !is_answer) return;
  if (inbound_.Receive(entry)) {
    DeliverComplete();
    // A message's status waits for its payload.
    if (entry.has_message() || entry.has_withdrawn()) return;
  } else if (entry.has_rejection()) {
    ReceiveRejection(entry.rejection());
  } else if (entry.has_overtaken()) {
    for (const std::uint64_t seq : entry.overtaken().seqs()) outbox_.OnOvertaken(seq);
  } else if (entry.body_case() == pb::Entry::kDelivered) {
    outbox_.OnDelivered(entry.delivered());
  } else if (entry.body_case() != pb::Entry::kConfirmRequest) {
    listener_.OnControl(*this, entry);
  } else if (outbox_.FindOffer(entry.confirm_request()) != nullptr) {
    pb::Entry answer;
    answer.set_confirm(entry.confirm_request());
    outbox_.Send(std::move(answer));
  }
  ScheduleStatus();
}

void Session::ReceiveRejection(const pb::Rejection& rejection) {
  const Error failure = Decode(rejection.failure());
  // A message that expired was still delivered, however soon we hear of it.
  const bool expired = rejection.was_delivered() && failure.code() == ErrorCode::kExpired;
  if (!expired && outbox_.Fail(rejection.seq(), failure)) return;
  if (rejection.was_delivered())
    context_.host.OnLateFailure({id(), epoch_, rejection.seq()}, failure);
}

void Session::ReceiveBye(const pb::Bye& bye) {
  if (said_bye_) return End(PeerState::kGone, std::string(kWeClosed));
  SayBye();
  End(PeerState::kGone, std::string(kHasClosed));
  if (bye.last_message() > inbound_.received())
    inbound_.ReportUnknownLoss("closed while it was out of touch");
  if (bye.last_late_rejection() > inbound_.received()) {
    context_.host.OnLateFailure(
        {id(), epoch_, 0}, PeerLost(fmt::format("{} has closed, and left messages of ours unread",
                                                base::Quote(peer().name))));
  }
}

void Session::DeliverComplete() {
  if (said_bye_ && state_ != PeerState::kGone) return;
  if (inbound_.DeliverComplete()) ScheduleStatus();
}

void Session::OnFetched(std::uint64_t seq, FetchResult result) {
  inbound_.OnFetched(seq, std::move(result));
  peer_is_waiting_ = true;  // The acknowledgement lets it free its copy.
  DeliverComplete();
}

void Session::AbortUnwanted() {
  inbound_.AbortUnwanted();
  DeliverComplete();
}

void Session::ReturnCredit(std::uint64_t cost) {
  inbound_.ReturnCredit(cost);
  ScheduleStatus();
}

void Session::Tick(Duration pause) {
  if (state_ == PeerState::kLost || state_ == PeerState::kGone) return;
  const Time now = context_.now;
  if (pause > ping_interval_) last_heard_ = std::min(last_heard_ + pause, now);
  const Duration timeout = context_.self.peer_timeout;
  const Time silence_ends = base::After(last_heard_, timeout);
  if (now >= silence_ends) {
    return End(PeerState::kLost,
               fmt::format("has been silent for {} (peer_timeout)", base::FormatDuration(timeout)));
  }
  if (outbox_.unacknowledged() > kMaxUnacknowledged)
    return End(PeerState::kGone, "has stopped acknowledging");
  if (now >= last_ping_ + ping_interval_) {
    last_ping_ = now;
    resend_requested_after_.reset();
    SendStatus();
  } else if (now >= status_due_) {
    SendStatus();
  }
  context_.TickBy(std::min({silence_ends, last_ping_ + ping_interval_, status_due_}));
}

void Session::SayBye() {
  outbox_.Flush();
  said_bye_ = true;
  SendStatus();
}

void Session::End(PeerState state, std::string why) {
  if (state_ == state || state_ == PeerState::kGone) return;
  state_ = state;
  why_ = std::move(why);
  context_.channels.OnRevoke(id());
  outbox_.Withdraw(peer(), why_);
  inbound_.AbortAll("its sender " + why_);
  DeliverComplete();
  listener_.OnState(*this);
}

}  // namespace tensorferry::protocol
