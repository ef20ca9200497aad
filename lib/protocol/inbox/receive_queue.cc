#include "protocol/inbox/receive_queue.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/hot_path.h"
#include "base/text.h"

namespace tensorferry::protocol {

void ReceiveQueue::Add(InboundMessage&& message) {
  requests_.AddParticipant(message.header->request_id, message.sender->instance, true);
  const InboundMessage& added = inbox_.Add(std::move(message), context_.now);
  context_.TickBy(inbox_.next_expiry());
  if (!added.many) return context_.host.WakeReceivers(added);
  context_.host.Wake({Topic::Kind::kEverything});
  ++unknown_loss_count_;
  unknown_losses_.Add(added);
}

TF_HOT_PATH std::optional<InboundMessage> ReceiveQueue::Take(const Filter& filter) {
  if (inbox_.next_expiry() <= context_.now) Tick();
  if (!unknown_losses_.empty() && filter.NamesRequestOrKey()) {
    if (auto gap = TakeUnknownLoss(filter)) return gap;
  }
  return TakeFromInbox(filter);
}

std::optional<InboundMessage> ReceiveQueue::TakeFromInbox(const Filter& filter) {
  auto message = inbox_.Take(filter);
  if (message) ReturnCredit(*message);
  return message;
}

TF_RARE_PATH std::optional<InboundMessage> ReceiveQueue::TakeUnknownLoss(const Filter& filter) {
  if (inbox_.empty()) unknown_losses_.Expire(context_.now);
  const auto* participants = requests_.ParticipantsOf(filter.request_id.value_or(""));
  const auto has_sent = [&](PeerId peer) {
    return participants != nullptr && std::ranges::any_of(*participants, [&](const auto& one) {
             return one.peer == peer && one.is_sender;
           });
  };
  return unknown_losses_.Take(filter, inbox_.Peek(filter), has_sent, context_.now);
}

void ReceiveQueue::PutBack(InboundMessage message) {
  if (requests_.Cancellation(message.header->request_id)) return;
  message.many ? context_.host.Wake({Topic::Kind::kEverything})
               : context_.host.WakeReceivers(message);
  inbox_.PutBack(std::move(message));
  context_.TickBy(inbox_.next_expiry());
}

std::size_t ReceiveQueue::Discard(std::string_view request_id) {
  std::size_t count = 0;
  for (InboundMessage& message : inbox_.TakeRequest(request_id)) {
    count += message.gap ? 0 : 1;
    ReturnCredit(message);
  }
  return count;
}

void ReceiveQueue::ReturnCredit(InboundMessage& message) {
  const auto cost = std::exchange(message.credit, std::nullopt);
  Session* session = cost ? sessions_.Find(message.sender->instance, message.epoch) : nullptr;
  if (session != nullptr) session->ReturnCredit(*cost);
}

void ReceiveQueue::ReportUnread(const InboundMessage& message, const Error& error) {
  if (Session* session = sessions_.Find(message.sender->instance, message.epoch))
    session->outbox().Reject(message.seq, error, true);
}

void ReceiveQueue::Clear() {
  inbox_.ForEachMessage([&](const InboundMessage& message) {
    ReportUnread(message, PeerLost(fmt::format("{} has closed without reading {}",
                                               base::Quote(context_.self.peer.name),
                                               message.header->Describe())));
  });
  inbox_ = Inbox();
}

TF_RARE_PATH void ReceiveQueue::Tick() {
  inbox_.Expire(context_.now, [&](InboundMessage& message) { Expire(message); });
  context_.TickBy(inbox_.next_expiry());
}

void ReceiveQueue::Expire(InboundMessage& message) {
  ++expired_;
  const Expired error(fmt::format("{} from {} expired unread at {} after {} (ttl)",
                                  message.header->Describe(), base::Quote(message.sender->name),
                                  base::Quote(context_.self.peer.name),
                                  base::FormatDuration(message.ttl)));
  message.BecomeGap(error);
  ReportUnread(message, error);
  ReturnCredit(message);
}

}  // namespace tensorferry::protocol
