#include "protocol/session/inbound_stream.h"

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

constexpr std::string_view kLostTouch = "the two lost touch for peer_timeout";

// What a gap keeps of a message that could not be read.
TF_RARE_PATH std::shared_ptr<const MessageHeader> BareHeader(std::string_view request_id,
                                                             std::string_view key) {
  return std::make_shared<MessageHeader>(
      MessageHeader{.request_id = std::string(request_id.substr(0, kMaxNameBytes)),
                    .key = std::string(key.substr(0, kMaxNameBytes))});
}

TF_RARE_PATH void RequireWholeTensors(const InboundMessage& message, const Region& payload) {
  const Layout& layout = message.header->layout;
  // Runs take no credit. The reply to a get has those of its whole ticket, whatever was selected.
  if (message.call == 0 && payload.runs().size() > layout.size())
    throw Corrupt("its payload has more runs than it has tensors");
  for (std::size_t i = 0; i < layout.size(); ++i) {
    if (payload.RunFrom(layout[i].offset, layout[i].nbytes).size != layout[i].nbytes)
      throw Corrupt("a tensor lies across two runs of its payload");
  }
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
      listener_(listener),
      credit_(context.self.inbox_max),
      provisional_(context.self.inbox_max) {}

bool InboundStream::Receive(pb::Entry& entry) {
  if (entry.has_message()) {
    ReceiveDescriptor(entry.seq(), *entry.mutable_message());
    return true;
  }
  ++received_;
  switch (entry.body_case()) {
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
      handled_ = received_;
      return false;
  }
}

InboundMessage InboundStream::Admit(std::uint64_t seq, std::uint64_t call, std::uint64_t cost) {
  InboundMessage message{.sender = peer_, .epoch = epoch_, .seq = seq, .call = call};
  if (call == 0) {
    credit_.Take(cost);
    message.credit = cost;
  }
  return message;
}

void InboundStream::AddComplete(InboundMessage&& message) {
  if (queue_.empty()) {
    handled_ = received_;
    Deliver(std::move(message));
  } else {
    queue_.MarkComplete(queue_.Add(std::move(message)).seq);
  }
}

// A message that has come since the offer is delivered first. If that one is still without room, it
// may be waiting for the offer's, which would then never come free.
TF_RARE_PATH bool InboundStream::HoldsUpItsRequest(Transfers::const_iterator provisional,
                                                   std::string_view request_id) const {
  return std::any_of(std::next(provisional), transfers_.end(), [&](const auto& later) {
    const InboundMessage* message = later.second.message;
    return message != nullptr && message->header->request_id == request_id &&
           context_.channels.LacksRoom({peer_->instance, epoch_, later.first});
  });
}

TF_RARE_PATH Error InboundStream::NotReceived(const InboundMessage& message, ErrorCode code,
                                              std::string_view why) const {
  return {code, fmt::format("{} from {} did not reach {}: {}", message.header->Describe(),
                            base::Quote(peer_->name), base::Quote(context_.self.peer.name), why)};
}

template <typename MakeHeader>
void InboundStream::ReceiveMessage(const Announcement& announced, const MakeHeader& make_header) {
  const ReceivedOffer& offer = announced.offer;
  const std::uint64_t seq = ++received_;
  const bool has_credit = announced.call != 0 || credit_.Tolerates(announced.cost);
  InboundMessage message = Admit(seq, announced.call, announced.cost);
  message.ttl = announced.ttl;
  message.counted = announced.counted;
  message.replaceable = announced.replaceable;

  // If the provisional transfer has been given up, this offer is opened like any other.
  auto transfer = transfers_.find(announced.commits);
  if (transfer != transfers_.end() && transfer->second.message != nullptr)
    transfer = transfers_.end();
  if (transfer != transfers_.end() && HoldsUpItsRequest(transfer, offer.request_id))
    Abort(std::exchange(transfer, transfers_.end()), std::nullopt);
  OpenedOffer opened;
  try {
    // The offer comes first, so that what it holds is released whatever else is wrong.
    if (transfer == transfers_.end()) {
      opened = context_.channels.Open(offer);
    } else if (transfer->second.size != offer.size) {
      throw Corrupt("its size is not that of the offer that it commits");
    }
    message.header = make_header();
    if (opened.payload.joined != nullptr) RequireWholeTensors(message, opened.payload);
    if (context_.self.checksum && !message.header->checksum) throw Corrupt("it has no checksum");
    if (!has_credit) throw Corrupt("its sender had no credit for it (inbox.max)");
    // Deliver asks too, so this is only to spare a wait or a fetch.
    if (!opened.here || !queue_.empty()) {
      if (const auto unwanted = listener_.WhyUnwanted(message)) message.BecomeGap(*unwanted);
    }
  } catch (const std::exception& failure) {
    const auto* error = dynamic_cast<const Error*>(&failure);
    const ErrorCode code = error != nullptr ? error->code() : ErrorCode::kExhausted;
    if (code == ErrorCode::kCorrupt) context_.host.OnMalformed(peer_->instance, failure.what());
    message.header = BareHeader(offer.request_id, announced.key);
    message.BecomeGap(NotReceived(message, code, failure.what()));
  }

  if (message.gap) {
    if (transfer != transfers_.end()) Abort(transfer, std::nullopt);
    AddComplete(std::move(message));
  } else if (transfer != transfers_.end()) {
    provisional_.Free(transfer->second.size);
    transfer->second.message = &queue_.Add(std::move(message));
    CompleteIfCommitted(transfer);
  } else if (opened.here) {
    message.payload = std::move(opened.payload);
    message.path = opened.path;
    message.writable = opened.writable;
    AddComplete(std::move(message));
  } else {
    TargetPlan plan = listener_.PlanTargets(message);
    transfers_[seq] = {.size = offer.size, .message = &queue_.Add(std::move(message))};
    context_.channels.Fetch(offer, std::move(opened), std::move(plan));
  }
}

// Later messages need the template, whatever becomes of this one. Returns its layout, or null.
const Layout* InboundStream::KeepTemplate(const pb::MessageDescriptor& descriptor) try {
  if (descriptor.template_number() == 0) return nullptr;
  Layout layout = DecodeLayout(descriptor);
  if (layout.footprint() > kUsualTableBytes) return nullptr;
  return &templates_
              .Add({descriptor.template_number(), std::move(layout),
                    descriptor.channel().substr(0, kMaxNameBytes),
                    DecodeDuration(descriptor.ttl_ns()), descriptor.has_checksum()})
              .layout;
} catch (const Corrupt&) {
  return nullptr;  // The message is refused for the same reason.
}

void InboundStream::ReceiveDescriptor(std::uint64_t seq, pb::MessageDescriptor& descriptor) {
  const Layout* const layout = KeepTemplate(descriptor);
  ReceiveMessage({.offer = {{peer_->instance, epoch_, seq},
                            descriptor.channel(),
                            descriptor.offer(),
                            descriptor.size(),
                            descriptor.request_id(),
                            descriptor.call() != 0},
                  .key = descriptor.key(),
                  .cost = descriptor.cost(),
                  .ttl = DecodeDuration(descriptor.ttl_ns()),
                  .call = descriptor.call(),
                  .commits = descriptor.commits(),
                  .counted = descriptor.counted(),
                  .replaceable = descriptor.replaceable()},
                 [&] { return DecodeHeader(descriptor, layout); });
}

TF_HOT_PATH void InboundStream::Receive(const Batch& batch) {
  // Those before are repeats. After a loss there is no such index, and the batch will come again.
  if (batch.first_seq > received_ + 1) return;
  for (std::size_t i = received_ + 1 - batch.first_seq; i < batch.messages.size(); ++i) {
    const BatchedMessage& batched = batch.messages[i];
    const Template* const known = templates_.Find(batched.template_number);
    // The message that made it was withdrawn. So was this one, and its marker will come.
    if (known == nullptr) return;
    const std::uint64_t size = known->layout.end();
    const auto make_header = [&] {
      RequireNames(batched.request_id, batched.key);
      auto header = context_.received_headers.Make(batched.request_id, batched.key, batched.meta,
                                                   known->layout);
      if (known->has_checksum) header->checksum = batched.checksum;
      return header;
    };
    ReceiveMessage({.offer = {{peer_->instance, epoch_, received_ + 1},
                              known->channel,
                              batched.offer,
                              size,
                              batched.request_id},
                    .key = batched.key,
                    .cost = size + batched.meta.size(),
                    .ttl = known->ttl},
                   make_header);
  }
}

void InboundStream::ReceiveWithdrawn(const pb::Entry& entry) {
  const pb::Withdrawn& marker = entry.withdrawn();
  InboundMessage message = Admit(entry.seq(), marker.call(), marker.cost());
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
  AddComplete(std::move(message));
}

// Ignoring a provisional offer is always safe, since the message that commits it repeats it.
void InboundStream::ReceiveProvisional(std::uint64_t seq, const pb::ProvisionalOffer& offer) {
  if (offer.size() == 0 || offer.size() > kMaxPayloadBytes ||
      offer.request_id().size() > kMaxNameBytes || !provisional_.Admits(offer.size())) {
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
  context_.channels.Fetch(received, std::move(opened), {});
}

void InboundStream::OnArrival(std::uint64_t seq, const Region& payload, std::uint64_t size) {
  const auto found = transfers_.find(seq);
  const InboundMessage* message = found != transfers_.end() ? found->second.message : nullptr;
  if (message != nullptr) listener_.OnArrival(*message, {message->header, payload, size});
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

TF_RARE_PATH void InboundStream::CompleteIfCommitted(Transfers::iterator transfer) {
  auto& [size, message, state, result] = transfer->second;
  if (message == nullptr || state != Transfer::State::kComplete) return;
  message->payload = std::move(result.payload);
  message->path = result.path;
  queue_.MarkComplete(message->seq);
  transfers_.erase(transfer);
}

// `error` is needed only if the transfer has a message.
TF_RARE_PATH void InboundStream::Abort(Transfers::iterator transfer,
                                       const std::optional<Error>& error) {
  context_.channels.Abort({peer_->instance, epoch_, transfer->first});
  if (InboundMessage* message = transfer->second.message) {
    const bool is_unwanted = error->code() == ErrorCode::kCancelled;
    message->BecomeGap(is_unwanted ? *error : NotReceived(*message, error->code(), error->what()));
    queue_.MarkComplete(message->seq);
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
  handled_ = received_;
  while (!queue_.empty()) {
    std::optional<InboundMessage> message = queue_.Pop();
    if (!message) break;
    Deliver(std::move(*message));
  }
  return std::exchange(has_delivered_, false);
}

void InboundStream::Deliver(InboundMessage&& message) {
  has_delivered_ = true;
  const std::uint64_t seq = message.seq;
  if (const auto unwanted = message.gap ? std::nullopt : listener_.WhyUnwanted(message))
    message.BecomeGap(*unwanted);
  if (message.gap) {
    if (const auto cost = std::exchange(message.credit, std::nullopt)) credit_.Free(*cost);
    outbox_.Reject(seq, *message.gap, false);
  } else if (seq < overtaken_through_) {
    pb::Entry entry;
    entry.set_delivered(seq);
    outbox_.Send(std::move(entry));
  }
  listener_.Deliver(std::move(message));
  if (queue_.empty()) return;
  if (const auto overtaken = queue_.Between(overtaken_through_, seq); !overtaken.empty()) {
    overtaken_through_ = seq;
    outbox_.ReportOvertaken(overtaken);
  }
}

void InboundStream::ReportUnknownLoss(std::string_view why) {
  InboundMessage message{.sender = peer_, .many = true};
  message.BecomeGap(PeerLost(
      fmt::format("messages from {} may have been lost: it {}", base::Quote(peer_->name), why)));
  listener_.Deliver(std::move(message));
}

void InboundStream::FillStatus(Status& status) const {
  status.received = received_;
  status.acknowledged = queue_.FirstAfter(overtaken_through_).value_or(handled_ + 1) - 1;
  status.freed = credit_.freed();
}

}  // namespace tensorferry::protocol
