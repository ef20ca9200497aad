#include "protocol/session/session.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "protocol/codec.h"
#include "protocol/limits.h"
#include "protocol/scratch_frame.h"

namespace tensorferry::protocol {
namespace {

// A status that nobody waits for is held this long, to ride on a reply or to cover more messages.
constexpr Duration kStatusDelay = std::chrono::milliseconds(2);

// Our messages, and a verdict and a cancel for each of the peer's, with room to spare.
constexpr std::size_t kMaxUnsettled = 8 * kMaxWaitingMessages;

Duration PingInterval(const Profile& self, const Profile& peer) {
  return std::clamp<Duration>(std::min(self.peer_timeout, peer.peer_timeout) / 8,
                              std::chrono::milliseconds(5), std::chrono::seconds(5));
}

}  // namespace

Session::Session(const Profile& self, Profile peer, std::uint64_t epoch, Owner& owner, Host& host)
    : self_(self),
      profile_(std::move(peer)),
      shared_peer_(std::make_shared<Peer>(profile_.peer)),
      epoch_(epoch),
      ping_interval_(PingInterval(self, profile_)),
      owner_(owner),
      host_(host),
      last_heard_(owner.now()),
      last_ping_(owner.now()) {
  owner_.Arm(last_ping_ + ping_interval_);
}

std::uint64_t Session::Send(Post post) {
  hurry_ = hurry_ || post.call != 0;  // Until it settles, the ticket cannot serve another reader.
  hurried_ = false;
  const bool is_message = post.call == 0;
  const std::uint64_t seq = outbox_.Add({.post = std::move(post)});
  if (is_message) last_message_ = seq;
  Flush();
  return seq;
}

void Session::Send(const FailedSend& failed) {
  pb::Entry entry;
  pb::Withdrawn& marker = *entry.mutable_withdrawn();
  marker.set_request_id(failed.request_id);
  marker.set_key(failed.key);
  marker.set_many(failed.many);
  Encode(failed.error, *marker.mutable_failure());
  sending_credit_.Take(0);
  hurried_ = false;
  last_message_ = outbox_.last() + 1;
  Send(std::move(entry));
}

void Session::Send(pb::Entry control) {
  if (control.has_verdict())
    (control.verdict().was_delivered() ? last_late_verdict_ : last_refusal_) = outbox_.last() + 1;
  outbox_.Add({.control = std::make_shared<pb::Entry>(std::move(control))});
  Flush();
}

void Session::RequestAck() {
  if (hurried_ || state_ != PeerState::kUp) return;
  hurry_ = hurried_ = true;
  SendStatus();
}

void Session::Flush() {
  while (const Outbox::Item* item = state_ == PeerState::kUp ? outbox_.next() : nullptr) {
    if (item->post.loan && !host_.HasPassed(id(), *item->post.loan)) return;
    ScratchFrame frame;
    pb::Entry& entry = *frame->mutable_entry();
    if (item->control) {
      entry = *item->control;
    } else {
      Encode(item->post, *entry.mutable_post());
    }
    outbox_.Advance();
    entry.set_seq(outbox_.sent());
    Transmit(*frame);
  }
}

void Session::Stamp(pb::Frame& frame) const {
  frame.set_epoch(epoch_);
  frame.set_peer_epoch(peer_epoch_);
}

void Session::Transmit(pb::Frame& frame) {
  Stamp(frame);
  pb::Status& status = *frame.mutable_status();
  status.set_sent(outbox_.sent());
  status.set_received(received_);
  status.set_settled(arrivals_.front().value_or(received_ + 1) - 1);
  status.set_last_refusal(last_refusal_);
  status.set_freed_bytes(receiving_credit_.freed().bytes);
  status.set_freed_messages(receiving_credit_.freed().messages);
  status.set_resend(std::exchange(resend_, false));
  status.set_urgent(std::exchange(hurry_, false));
  if (std::exchange(status_due_, base::kNever) != base::kNever) peer_is_waiting_ = false;
  host_.Transmit(id(), frame);
}

void Session::SendStatus() {
  pb::Frame frame;
  if (said_bye_) {
    frame.mutable_bye()->set_last_message(last_message_);
    frame.mutable_bye()->set_last_late_verdict(last_late_verdict_);
  }
  Transmit(frame);
}

void Session::ScheduleStatus() {
  if (status_due_ == base::kNever) {
    status_due_ = owner_.now() + kStatusDelay;
    if (!peer_is_waiting_) owner_.Arm(status_due_);
  }
  if (peer_is_waiting_) SendStatus();
}

void Session::ServePull(Arrivals::Range range) {
  // The peer has the descriptor, so it will never ask for the entry again.
  if (const pb::Entry* marker = outbox_.FindWithdrawn(range.seq)) {
    pb::Frame frame;
    *frame.mutable_entry() = *marker;
    frame.mutable_entry()->set_seq(range.seq);
    return Transmit(frame);
  }
  Post* post = outbox_.Find(range.seq);
  if (post == nullptr) return;
  const Payload payload =
      post->loan ? host_.FindLent(id(), *post->loan).value_or(Payload()) : post->parcel.payload;
  if (!payload.keep) return;
  const std::uint64_t size = post->parcel.contents->layout.end();
  if (range.size > kChunkBytes || range.offset > size || range.size > size - range.offset) {
    return host_.OnMalformed(peer(), "it pulled bytes from outside a message");
  }
  // No status: on their own connection, chunks overtake entries, which would look like a loss.
  pb::Frame frame;
  Stamp(frame);
  frame.mutable_chunk()->set_seq(range.seq);
  frame.mutable_chunk()->set_offset(range.offset);
  host_.TransmitChunk(id(), frame, payload.Part(range.offset, range.size));
}

void Session::Reconnected() {
  resend_ = true;
  hurried_ = false;
  SendStatus();
  arrivals_.RestartPulls();
  Advance();
}

Time Session::Tick() {
  if (state_ == PeerState::kLost || state_ == PeerState::kGone) return base::kNever;
  const Time now = owner_.now();
  const Time silence_ends = base::After(last_heard_, self_.peer_timeout);
  if (now >= silence_ends) {
    End(PeerState::kLost, fmt::format("has been silent for {} (peer_timeout)",
                                      base::FormatDuration(self_.peer_timeout)));
    return base::kNever;
  }
  if (outbox_.size() > kMaxUnsettled) {
    End(PeerState::kGone, "has stopped acknowledging");
    return base::kNever;
  }
  if (now >= pulls_stall_) {
    pulls_stall_ = base::kNever;
    arrivals_.RestartPulls();
    Advance();
  }
  if (now >= last_ping_ + ping_interval_) {
    last_ping_ = now;
    asked_to_resend_.reset();
    SendStatus();
  } else if (now >= status_due_) {
    SendStatus();
  }
  return std::min({silence_ends, last_ping_ + ping_interval_, status_due_, pulls_stall_});
}

void Session::DiscountPause(Duration pause) {
  last_heard_ = std::min(last_heard_ + pause, owner_.now());
}

void Session::SayBye() {
  said_bye_ = true;
  SendStatus();
}

void Session::End(PeerState state, std::string why) {
  if (state_ == state || state_ == PeerState::kGone) return;
  state_ = state;
  why_ = std::move(why);
  host_.Recall(id());
  outbox_.Withdraw(peer(), why_);
  arrivals_.Abort([&](const InboundMessage& letter) {
    return Unreceived(letter, ErrorCode::kPeerLost, "its sender " + why_);
  });
  Advance();
  owner_.OnState(*this);
}

}  // namespace tensorferry::protocol
