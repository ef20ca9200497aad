#include <fmt/core.h>

#include <cstring>
#include <utility>

#include "base/text.h"
#include "protocol/codec.h"
#include "protocol/limits.h"
#include "protocol/session/session.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {
namespace {

constexpr std::string_view kLostTouch = "the two lost touch for peer_timeout";

// What a gap keeps of a message that could not be read.
std::shared_ptr<const MessageHeader> BareContents(const std::string& request_id,
                                                  const std::string& key) {
  return std::make_shared<MessageHeader>(MessageHeader{
      .request_id = request_id.substr(0, kMaxNameBytes), .key = key.substr(0, kMaxNameBytes)});
}

// What a receiver is told of a send that failed with `code`. Most codes would mean something else
// from a receive: Timeout that nothing matched, and Closed that its own endpoint is closed.
ErrorCode GapCode(ErrorCode code) {
  if (code == ErrorCode::kPeerLost || code == ErrorCode::kClosed) return ErrorCode::kPeerLost;
  return code == ErrorCode::kExhausted ? code : ErrorCode::kExpired;
}

pb::Entry VerdictOn(std::uint64_t seq, const Error& error, bool was_delivered) {
  pb::Entry entry;
  pb::Verdict& verdict = *entry.mutable_verdict();
  verdict.set_seq(seq);
  verdict.set_was_delivered(was_delivered);
  protocol::Encode(error, *verdict.mutable_failure());
  return entry;
}

}  // namespace

bool Session::IsSupersededBy(const pb::Frame& frame) const {
  return agreed_ && frame.epoch() > peer_epoch_;
}

// Whether the frame belongs to this session, on both sides. If the peer does not know our side
// yet, tells it.
bool Session::Agree(const pb::Frame& frame) {
  if (frame.epoch() == 0 || frame.epoch() < peer_epoch_) return false;
  const bool of_forgotten_session = frame.peer_epoch() != 0 && frame.peer_epoch() != epoch_;
  if (!of_forgotten_session) {
    // Its earlier side may have been up and sending, though nothing of that got here.
    if (peer_epoch_ != 0 && peer_epoch_ != frame.epoch()) SuspectLoss(kForgotUs);
    peer_epoch_ = frame.epoch();
  } else if (frame.status().sent() != 0) {
    SuspectLoss(kWasForgotten);
  }
  if (frame.peer_epoch() == epoch_) return true;
  SendStatus();
  return false;
}

bool Session::Receive(pb::Frame& frame, const Payload& chunk) {
  if (state_ == PeerState::kGone || !Agree(frame)) return false;
  last_heard_ = owner_.now();
  if (state_ != PeerState::kUp) {
    if (!std::exchange(agreed_, true) && !suspicion_.empty()) ReportUnknownLoss(suspicion_);
    state_ = PeerState::kUp;
    owner_.Arm(last_heard_);
    owner_.OnState(*this);
    Reconnected();
    Flush();
  }
  switch (frame.body_case()) {
    case pb::Frame::kEntry:
      ReceiveEntry(*frame.mutable_entry());
      break;
    case pb::Frame::kPull:
      ServePull({frame.pull().seq(), frame.pull().offset(), frame.pull().size()});
      break;
    case pb::Frame::kChunk:
      ReceiveChunk(frame, chunk);
      return false;
    default:
      break;
  }
  const bool news = ReceiveStatus(frame.status());
  if (frame.has_bye()) ReceiveBye(frame.bye());
  return news || frame.has_entry();
}

void Session::ReceiveBye(const pb::Bye& bye) {
  if (said_bye_) return End(PeerState::kGone, std::string(kWeClosed));
  SayBye();
  End(PeerState::kGone, std::string(kHasClosed));
  if (bye.last_message() > received_) ReportUnknownLoss("closed while it was out of touch");
  if (bye.last_late_verdict() > received_) {
    host_.OnLateFailure({id(), epoch_, 0},
                        PeerLost(fmt::format("{} has closed, and left messages of ours unread",
                                             base::Quote(peer().name))));
  }
}

// Returns whether it brought an acknowledgement or credit.
bool Session::ReceiveStatus(const pb::Status& status) {
  if (status.settled() > outbox_.last()) {
    host_.OnMalformed(peer(), "it acknowledged what was never sent");
    return false;
  }
  // Until its refusals have arrived, `settled` would pass them off as deliveries.
  bool news = status.settled() > outbox_.settled() && status.last_refusal() <= received_;
  if (news) outbox_.Settle(status.settled());
  news = sending_credit_.Update({status.freed_bytes(), status.freed_messages()}) || news;
  if (news) hurried_ = false;

  // The resume rule: send again from the first entry that the peer lacks.
  if (status.resend()) outbox_.Rewind(status.received());
  Flush();

  peer_is_waiting_ = peer_is_waiting_ || status.urgent();
  if (status.sent() > received_ && asked_to_resend_ != received_ && !said_bye_) {
    asked_to_resend_ = received_;
    resend_ = true;
    SendStatus();
  } else if (peer_is_waiting_ && status_due_ != base::kNever) {
    SendStatus();
  }
  return news;
}

void Session::ReceiveEntry(pb::Entry& entry) {
  if (entry.has_withdrawn() && arrivals_.IsPulling(entry.seq())) {
    return AbortPull(entry.seq(), ErrorCode::kPeerLost, kLostTouch);
  }
  // Anything but the next entry is a repeat, or follows a loss and will come again.
  if (entry.seq() != received_ + 1) return;
  if (said_bye_ && !entry.has_verdict()) return;
  ++received_;
  switch (entry.body_case()) {
    case pb::Entry::kPost:
      return ReceivePost(entry.seq(), *entry.mutable_post());
    case pb::Entry::kWithdrawn:
      return ReceiveWithdrawn(entry);
    case pb::Entry::kVerdict:
      ReceiveVerdict(entry);
      break;
    default:
      owner_.Control(*this, entry);
      break;
  }
  ScheduleStatus();
}

InboundMessage Session::NewLetter(std::uint64_t seq, std::uint64_t call, std::uint64_t cost) {
  InboundMessage letter{.sender = shared_peer_, .epoch = epoch_, .seq = seq, .call = call};
  if (call == 0) {
    receiving_credit_.Take(cost);
    letter.credit = cost;
  }
  return letter;
}

Error Session::Unreceived(const InboundMessage& letter, ErrorCode code,
                          std::string_view why) const {
  return {code, fmt::format("{} from {} did not reach {}: {}", letter.parcel.contents->Describe(),
                            base::Quote(peer().name), base::Quote(self_.peer.name), why)};
}

void Session::ReceivePost(std::uint64_t seq, pb::Post& post) {
  // A gap has no bytes, and can get ahead of a large message that was admitted as the only one.
  const Credit::Amount waiting = receiving_credit_.waiting();
  const bool has_credit = post.call() != 0 ||
                          (waiting.bytes == 0 && waiting.messages < kMaxWaitingMessages) ||
                          receiving_credit_.Admits(post.cost(), self_.inbox_max);
  InboundMessage letter = NewLetter(seq, post.call(), post.cost());
  letter.ttl = DecodeDuration(post.ttl_ns());
  letter.counted = post.counted();
  bool pull = false;
  try {
    pull = OpenPayload(post, letter);
    if (!has_credit) throw Corrupt("its sender had no credit for it (inbox.max)");
    if (const auto unwanted = owner_.Screen(letter)) letter.BecomeGap(*unwanted);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kCorrupt) host_.OnMalformed(peer(), error.what());
    letter.parcel.contents = BareContents(post.request_id(), post.key());
    letter.BecomeGap(Unreceived(letter, error.code(), error.what()));
  }
  pull = pull && !letter.gap;
  arrivals_.Add(std::move(letter), pull);
  if (pull) host_.FindRoom({id(), epoch_, seq}, post.size(), post.request_id());
  Advance();
}

// Returns whether the payload has to be pulled.
bool Session::OpenPayload(pb::Post& post, InboundMessage& letter) {
  // The loan comes first, so that it is released whatever else is wrong.
  if (post.has_loan()) {
    const pb::Loan& loan = post.loan();
    Borrowed borrowed = host_.Borrow(id(), {loan.id(), loan.segment(), loan.offset()}, post.size());
    letter.parcel.payload = std::move(borrowed.payload);
    letter.path = borrowed.path;
    letter.writable = loan.exclusive() || letter.path == Path::kInline;
  }
  letter.parcel.contents = DecodeContents(post);
  if (self_.checksum && !post.has_checksum()) throw Corrupt("it has no checksum");
  if (post.size() == 0) return false;
  if (!self_.paths.Has(letter.path)) {
    throw Corrupt(
        fmt::format("it needs the path {}, which `paths` forbids", ToString(letter.path)));
  }
  if (!post.embedded().empty()) {
    letter.parcel.payload = Payload::OnHeap(post.size());
    std::memcpy(letter.parcel.payload.data, post.embedded().data(), post.size());
  }
  return letter.parcel.payload.data == nullptr;
}

void Session::ReceiveWithdrawn(const pb::Entry& entry) {
  const pb::Withdrawn& marker = entry.withdrawn();
  InboundMessage letter = NewLetter(entry.seq(), marker.call(), marker.cost());
  letter.many = marker.many();
  letter.parcel.contents = BareContents(marker.request_id(), marker.key());
  if (!marker.has_failure()) {
    letter.gap = Unreceived(letter, ErrorCode::kPeerLost, kLostTouch);
  } else if (const Error failure = Decode(marker.failure()); letter.many) {
    letter.gap = Error(GapCode(failure.code()),
                       fmt::format("messages from {} were lost, too many to report one by one: {}",
                                   base::Quote(peer().name), failure.what()));
  } else {
    letter.gap = Unreceived(letter, GapCode(failure.code()),
                            fmt::format("its send failed: {}", failure.what()));
  }
  arrivals_.Add(std::move(letter), false);
  Advance();
}

void Session::ReceiveVerdict(const pb::Entry& entry) {
  const pb::Verdict& verdict = entry.verdict();
  const Error failure = Decode(verdict.failure());
  Post* post = outbox_.Find(verdict.seq());
  // A message that expired was still delivered, however soon its verdict comes.
  if (verdict.was_delivered() && (post == nullptr || failure.code() == ErrorCode::kExpired)) {
    host_.OnLateFailure({id(), epoch_, verdict.seq()}, failure);
  } else if (post != nullptr) {
    Outbox::Decide(*post, failure);
  }
}

void Session::ReceiveChunk(const pb::Frame& frame, const Payload& bytes) {
  const std::uint64_t seq = frame.chunk().seq();
  if (auto place = arrivals_.Accept({seq, frame.chunk().offset(), bytes.size})) {
    pulls_stall_ = base::kNever;
    host_.Copy({id(), epoch_, seq}, bytes, std::move(*place));
  } else {
    Advance();
  }
}

void Session::OnRoom(std::uint64_t seq, Payload room) {
  arrivals_.SetRoom(seq, std::move(room));
  Advance();
}

void Session::OnNoRoom(std::uint64_t seq, const Error& error) {
  // A Timeout would tell the sender that nothing was sent, and Recv's caller to try again.
  AbortPull(seq, ErrorCode::kExhausted, error.what());
}

void Session::AbortPull(std::uint64_t seq, ErrorCode code, std::string_view why) {
  arrivals_.Abort([&](const InboundMessage& letter) -> std::optional<Error> {
    if (letter.seq != seq) return std::nullopt;
    return Unreceived(letter, code, why);
  });
  Advance();
}

void Session::OnCopied(std::uint64_t seq, std::uint64_t size) {
  arrivals_.Copied(seq, size);
  if (!arrivals_.IsPulling(seq)) peer_is_waiting_ = true;  // To free its copy.
  Advance();
}

void Session::Rescreen() {
  arrivals_.Abort([&](const InboundMessage& letter) { return owner_.Screen(letter); });
  Advance();
}

// Hands over the letters that are complete, and pulls what the others lack.
void Session::Advance() {
  if (said_bye_ && state_ != PeerState::kGone) return;
  bool any = false;
  while (auto letter = arrivals_.Pop()) {
    any = true;
    if (const auto unwanted = letter->gap ? std::nullopt : owner_.Screen(*letter)) {
      letter->BecomeGap(*unwanted);
    }
    if (letter->gap) {
      if (const auto cost = std::exchange(letter->credit, std::nullopt))
        receiving_credit_.Free(*cost);
      Send(VerdictOn(letter->seq, *letter->gap, false));
    }
    owner_.Deliver(std::move(*letter));
  }
  if (state_ != PeerState::kUp) return;
  if (any) ScheduleStatus();

  for (const Arrivals::Range& range : arrivals_.NextPulls()) {
    pb::Frame frame;
    frame.mutable_pull()->set_seq(range.seq);
    frame.mutable_pull()->set_offset(range.offset);
    frame.mutable_pull()->set_size(range.size);
    Transmit(frame);
  }
  if (!arrivals_.awaiting_chunks()) {
    pulls_stall_ = base::kNever;
  } else if (pulls_stall_ == base::kNever) {
    pulls_stall_ = owner_.now() + 4 * ping_interval_;
    owner_.Arm(pulls_stall_);
  }
}

void Session::ReturnCredit(std::uint64_t cost) {
  receiving_credit_.Free(cost);
  if (state_ == PeerState::kUp) ScheduleStatus();
}

void Session::ReportUnread(std::uint64_t seq, const Error& error) {
  Send(VerdictOn(seq, error, true));
}

void Session::ReportUnknownLoss(std::string_view why) {
  InboundMessage letter{.sender = shared_peer_, .many = true};
  letter.BecomeGap(PeerLost(
      fmt::format("messages from {} may have been lost: it {}", base::Quote(peer().name), why)));
  owner_.Deliver(std::move(letter));
}

}  // namespace tensorferry::protocol
