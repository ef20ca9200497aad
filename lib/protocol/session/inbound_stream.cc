#include "protocol/session/inbound_stream.h"

#include <fmt/core.h>

#include <utility>

#include "base/text.h"
#include "protocol/codec.h"
#include "protocol/limits.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {
namespace {

constexpr std::string_view kLostTouch = "the two lost touch for peer_timeout";

// What a gap keeps of a message that could not be read.
std::shared_ptr<const MessageHeader> BareHeader(const std::string& request_id,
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

}  // namespace

InboundStream::InboundStream(Context& context, const Peer& peer, std::uint64_t epoch,
                             Outbox& outbox, Listener& listener)
    : context_(context),
      peer_(std::make_shared<Peer>(peer)),
      epoch_(epoch),
      outbox_(outbox),
      listener_(listener) {}

bool InboundStream::Receive(pb::Entry& entry) {
  ++received_;
  switch (entry.body_case()) {
    case pb::Entry::kMessage:
      ReceiveDescriptor(entry.seq(), *entry.mutable_message());
      return true;
    case pb::Entry::kWithdrawn:
      ReceiveWithdrawn(entry);
      return true;
    case pb::Entry::kProvisionalOffer:
      ReceiveProvisional(entry.seq(), entry.provisional_offer());
      return true;
    case pb::Entry::kRetract:
      if (const auto found = transfers_.find(entry.retract());
          found != transfers_.end() && found->second.message == nullptr) {
        Abort(found, std::nullopt);
      }
      return true;
    case pb::Entry::kRevokeThrough:
      AbortThrough(entry.revoke_through(), kLostTouch);
      return true;
    case pb::Entry::kConfirm:
      ReceiveConfirmation(entry.confirm());
      return true;
    default:
      return false;
  }
}

InboundStream::Queued& InboundStream::Enqueue(std::uint64_t seq, std::uint64_t call,
                                              std::uint64_t cost) {
  Queued& queued = queue_.emplace_back(
      Queued{.message = {.sender = peer_, .epoch = epoch_, .seq = seq, .call = call}});
  if (call == 0) {
    credit_.Take(cost);
    queued.message.credit = cost;
  }
  return queued;
}

Error InboundStream::NotReceived(const InboundMessage& message, ErrorCode code,
                                 std::string_view why) const {
  return {code, fmt::format("{} from {} did not reach {}: {}", message.header->Describe(),
                            base::Quote(peer_->name), base::Quote(context_.self.peer.name), why)};
}

void InboundStream::ReceiveDescriptor(std::uint64_t seq, pb::MessageDescriptor& descriptor) {
  // A gap has no bytes, and can get ahead of a large message that was admitted as the only one.
  const Credit::Amount waiting = credit_.waiting();
  const bool has_credit = descriptor.call() != 0 ||
                          (waiting.bytes == 0 && waiting.messages < kMaxWaitingMessages) ||
                          credit_.Admits(descriptor.cost(), context_.self.inbox_max);
  Queued& queued = Enqueue(seq, descriptor.call(), descriptor.cost());
  InboundMessage& message = queued.message;
  message.ttl = DecodeDuration(descriptor.ttl_ns());
  message.counted = descriptor.counted();

  // If the provisional transfer has been given up, this offer is opened like any other.
  auto transfer = transfers_.find(descriptor.commits());
  if (transfer != transfers_.end() && transfer->second.message != nullptr)
    transfer = transfers_.end();
  const ReceivedOffer offer{{peer_->instance, epoch_, seq},
                            descriptor.channel(),
                            descriptor.offer(),
                            descriptor.size(),
                            descriptor.request_id()};
  OpenedOffer opened;
  try {
    // The offer comes first, so that what it holds is released whatever else is wrong.
    if (transfer == transfers_.end()) {
      opened = context_.channels.Open(offer);
    } else if (transfer->second.size != descriptor.size()) {
      throw Corrupt("its size is not that of the offer that it commits");
    }
    message.header = DecodeHeader(descriptor);
    if (context_.self.checksum && !descriptor.has_checksum()) throw Corrupt("it has no checksum");
    if (!has_credit) throw Corrupt("its sender had no credit for it (inbox.max)");
    if (const auto unwanted = listener_.WhyUnwanted(message)) message.BecomeGap(*unwanted);
  } catch (const std::exception& failure) {
    const auto* error = dynamic_cast<const Error*>(&failure);
    const ErrorCode code = error != nullptr ? error->code() : ErrorCode::kExhausted;
    if (code == ErrorCode::kCorrupt) context_.host.OnMalformed(peer_->instance, failure.what());
    message.header = BareHeader(descriptor.request_id(), descriptor.key());
    message.BecomeGap(NotReceived(message, code, failure.what()));
  }

  if (transfer != transfers_.end()) {
    if (message.gap) return Abort(transfer, std::nullopt);
    provisional_.Free(transfer->second.size);
    transfer->second.message = &message;
    queued.transfer = transfer->first;
    CompleteIfCommitted(transfer);
  } else if (!message.gap && opened.here) {
    message.payload = std::move(opened.payload);
    message.path = opened.path;
    message.writable = opened.writable;
  } else if (!message.gap) {
    transfers_[seq] = {.size = offer.size, .message = &message};
    queued.transfer = seq;
    context_.channels.Fetch(offer, std::move(opened));
  }
}

void InboundStream::ReceiveWithdrawn(const pb::Entry& entry) {
  const pb::Withdrawn& marker = entry.withdrawn();
  InboundMessage& message = Enqueue(entry.seq(), marker.call(), marker.cost()).message;
  message.many = marker.many();
  message.header = BareHeader(marker.request_id(), marker.key());
  if (!marker.has_failure()) {
    message.gap = NotReceived(message, ErrorCode::kPeerLost, kLostTouch);
  } else if (const Error failure = Decode(marker.failure()); message.many) {
    message.gap = Error(GapCode(failure.code()),
                        fmt::format("messages from {} were lost, too many to report one by one: {}",
                                    base::Quote(peer_->name), failure.what()));
  } else {
    message.gap = NotReceived(message, GapCode(failure.code()),
                              fmt::format("its send failed: {}", failure.what()));
  }
}

// Ignoring a provisional offer is always safe, since the message that commits it repeats it.
void InboundStream::ReceiveProvisional(std::uint64_t seq, const pb::ProvisionalOffer& offer) {
  if (offer.size() == 0 || offer.size() > kMaxPayloadBytes ||
      offer.request_id().size() > kMaxNameBytes ||
      !provisional_.Admits(offer.size(), context_.self.inbox_max)) {
    return;
  }
  const ReceivedOffer received{{peer_->instance, epoch_, seq},
                               offer.channel(),
                               offer.offer(),
                               offer.size(),
                               offer.request_id()};
  OpenedOffer opened;
  try {
    opened = context_.channels.Open(received);
  } catch (const Error&) {
    return;
  }
  if (opened.here) return;  // Read in place, it would show bytes that are not staged yet.
  provisional_.Take(offer.size());
  transfers_[seq] = {.size = offer.size()};
  context_.channels.Fetch(received, std::move(opened));
}

void InboundStream::OnFetched(std::uint64_t seq, FetchResult result) {
  const auto found = transfers_.find(seq);
  if (found == transfers_.end()) return;
  if (result.failure) return Abort(found, result.failure);
  Transfer& transfer = found->second;
  transfer.result = std::move(result);
  if (transfer.result.needs_confirmation) {
    // The owner may have given us up and reused the memory, and such a read would not have noticed.
    transfer.state = Transfer::State::kUnconfirmed;
    pb::Entry entry;
    entry.set_confirm_request(seq);
    outbox_.Send(std::move(entry));
    return;
  }
  transfer.state = Transfer::State::kComplete;
  CompleteIfCommitted(found);
}

void InboundStream::ReceiveConfirmation(std::uint64_t seq) {
  const auto found = transfers_.find(seq);
  if (found == transfers_.end() || found->second.state != Transfer::State::kUnconfirmed) return;
  found->second.state = Transfer::State::kComplete;
  CompleteIfCommitted(found);
}

void InboundStream::CompleteIfCommitted(Transfers::iterator transfer) {
  auto& [size, message, state, result] = transfer->second;
  if (message == nullptr || state != Transfer::State::kComplete) return;
  message->payload = std::move(result.payload);
  message->path = result.path;
  transfers_.erase(transfer);
}

// `error` is needed only if the transfer has a message.
void InboundStream::Abort(Transfers::iterator transfer, const std::optional<Error>& error) {
  context_.channels.Abort({peer_->instance, epoch_, transfer->first});
  if (InboundMessage* message = transfer->second.message) {
    const bool is_unwanted = error->code() == ErrorCode::kCancelled;
    message->BecomeGap(is_unwanted ? *error : NotReceived(*message, error->code(), error->what()));
  } else {
    // An offer that was never committed was never a message, so it leaves no gap.
    provisional_.Free(transfer->second.size);
  }
  transfers_.erase(transfer);
}

void InboundStream::AbortThrough(std::uint64_t seq, std::string_view why) {
  while (!transfers_.empty() && transfers_.begin()->first <= seq)
    Abort(transfers_.begin(), PeerLost(std::string(why)));
}

void InboundStream::AbortAll(std::string_view why) { AbortThrough(received_, why); }

void InboundStream::AbortUnwanted() {
  for (auto next = transfers_.begin(); next != transfers_.end();) {
    const auto transfer = next++;
    const InboundMessage* message = transfer->second.message;
    if (message == nullptr) continue;
    if (const auto unwanted = listener_.WhyUnwanted(*message)) Abort(transfer, unwanted);
  }
}

bool InboundStream::DeliverComplete() {
  bool any = false;
  while (!queue_.empty() && !transfers_.contains(queue_.front().transfer)) {
    any = true;
    InboundMessage message = std::move(queue_.front().message);
    queue_.pop_front();
    if (const auto unwanted = message.gap ? std::nullopt : listener_.WhyUnwanted(message))
      message.BecomeGap(*unwanted);
    if (message.gap) {
      if (const auto cost = std::exchange(message.credit, std::nullopt)) credit_.Free(*cost);
      outbox_.Reject(message.seq, *message.gap, false);
    }
    listener_.Deliver(std::move(message));
  }
  return any;
}

void InboundStream::ReportUnknownLoss(std::string_view why) {
  InboundMessage message{.sender = peer_, .many = true};
  message.BecomeGap(PeerLost(
      fmt::format("messages from {} may have been lost: it {}", base::Quote(peer_->name), why)));
  listener_.Deliver(std::move(message));
}

void InboundStream::FillStatus(pb::Status& status) const {
  status.set_received(received_);
  status.set_acknowledged(queue_.empty() ? received_ : queue_.front().message.seq - 1);
  status.set_freed_bytes(credit_.freed().bytes);
  status.set_freed_messages(credit_.freed().messages);
}

}  // namespace tensorferry::protocol
