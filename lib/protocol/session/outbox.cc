#include "protocol/session/outbox.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/hot_path.h"
#include "base/text.h"
#include "protocol/codec.h"
#include "protocol/limits.h"
#include "protocol/scratch_frame.h"

namespace tensorferry::protocol {
namespace {

void Decide(OutboundMessage& message, const std::optional<Error>& failure) {
  if (const OnOutcome on_outcome = std::exchange(message.on_outcome, nullptr)) on_outcome(failure);
}

bool SuitsTemplate(const OutboundMessage& message) {
  const MessageHeader& header = *message.header;
  return message.call == 0 && message.commits == 0 && header.meta.size() <= Batch::kMaxMetaBytes &&
         header.layout.footprint() <= kUsualTableBytes;
}

}  // namespace

std::uint64_t Outbox::Send(OutboundMessage&& message) {
  if (message.commits != 0 && FindOffer(message.commits) == nullptr) message.commits = 0;
  const std::uint64_t seq = last() + 1;
  if (message.call == 0) last_message_ = seq;
  Item& item = items_.emplace_back(std::move(message));
  if (SuitsTemplate(item.message)) {
    item.template_number = templates_.Find(item.message);
    item.is_batched = item.template_number != 0;
    if (!item.is_batched) item.template_number = templates_.Add(item.message);
  }
  const std::size_t bytes =
      item.message.header->meta.size() + item.message.offer->descriptor().size();
  if (!item.is_batched || !context_.bursts.Hold(*this, burst_, bytes, context_.now)) Flush();
  return seq;
}

TF_RARE_PATH std::uint64_t Outbox::Send(pb::Entry control) {
  items_.emplace_back(std::make_shared<pb::Entry>(std::move(control)));
  const std::uint64_t seq = last();
  Flush();
  return seq;
}

void Outbox::Send(const FailedSend& failed) {
  pb::Entry entry;
  pb::Withdrawn& marker = *entry.mutable_withdrawn();
  marker.set_request_id(failed.request_id);
  marker.set_key(failed.key);
  marker.set_many(failed.many);
  Encode(failed.error, *marker.mutable_failure());
  credit_.Take(0);
  last_message_ = last() + 1;
  Send(std::move(entry));
}

TF_RARE_PATH void Outbox::Reject(std::uint64_t seq, const Error& error, bool was_delivered) {
  pb::Entry entry;
  pb::Rejection& rejection = *entry.mutable_rejection();
  rejection.set_seq(seq);
  rejection.set_was_delivered(was_delivered);
  Encode(error, *rejection.mutable_failure());
  (was_delivered ? last_late_rejection_ : last_exception_) = last() + 1;
  Send(std::move(entry));
}

TF_RARE_PATH void Outbox::ReportOvertaken(std::span<const std::uint64_t> seqs) {
  pb::Entry entry;
  entry.mutable_overtaken()->mutable_seqs()->Assign(seqs.begin(), seqs.end());
  last_exception_ = last() + 1;
  Send(std::move(entry));
}

void Outbox::Flush() {
  context_.bursts.Release(*this, burst_);
  while (sent_ < last() && writer_.IsUp()) {
    const Item& item = items_[sent_ - acknowledged_];
    if (!item.control && !item.message.offer->ready()) return;
    item.is_batched ? TransmitBatch() : TransmitAlone(item);
  }
}

void Outbox::TransmitBatch() {
  Batch& batch = context_.outgoing_batch;
  batch.first_seq = sent_ + 1;
  batch.messages.clear();
  std::size_t bytes = 0;
  auto item = items_.begin() + static_cast<std::ptrdiff_t>(sent_ - acknowledged_);
  do {
    const MessageHeader& header = *item->message.header;
    batch.messages.push_back({item->template_number, header.checksum.value_or(0), header.request_id,
                              header.key, header.meta, item->message.offer->descriptor()});
    bytes += batch.messages.back().text_bytes();
    ++item;
  } while (item != items_.end() && item->is_batched && item->message.offer->ready() &&
           bytes < Batch::kFullAtBytes && batch.messages.size() < Batch::kMaxMessages);
  sent_ += batch.messages.size();
  writer_.Transmit(batch);
}

TF_RARE_PATH void Outbox::TransmitAlone(const Item& item) {
  ScratchFrame frame;
  pb::Entry& entry = *frame->mutable_entry();
  if (item.control) {
    entry = *item.control;
  } else {
    // Until a reply is acknowledged, its ticket cannot serve another reader.
    urgent_ = item.message.call != 0;
    Encode(item.message, *entry.mutable_message());
    entry.mutable_message()->set_template_number(item.template_number);
  }
  entry.set_seq(++sent_);
  writer_.Transmit(*frame);
}

std::uint64_t Outbox::OfferProvisionally(const std::shared_ptr<Offer>& offer, std::uint64_t size,
                                         const std::string& request_id) {
  pb::Entry entry;
  pb::ProvisionalOffer& out = *entry.mutable_provisional_offer();
  out.set_request_id(request_id);
  out.set_size(size);
  out.mutable_channel()->assign(offer->channel());
  out.mutable_offer()->assign(offer->descriptor());
  provisional_[last() + 1] = offer;
  return Send(std::move(entry));
}

void Outbox::Retract(std::uint64_t seq) {
  if (provisional_.erase(seq) == 0) return;
  pb::Entry entry;
  entry.set_retract(seq);
  Send(std::move(entry));
}

Offer* Outbox::FindOffer(std::uint64_t seq) const {
  if (const auto found = provisional_.find(seq); found != provisional_.end())
    return found->second.lock().get();
  if (const auto found = overtaken_.find(seq); found != overtaken_.end())
    return found->second.offer.get();
  if (seq <= acknowledged_ || seq > last()) return nullptr;
  return items_[seq - acknowledged_ - 1].message.offer.get();
}

void Outbox::FillStatus(Status& status) {
  status.sent = sent_;
  status.last_exception = last_exception_;
  status.urgent = std::exchange(urgent_, false);
}

void Outbox::FillBye(pb::Bye& bye) const {
  bye.set_last_message(last_message_);
  bye.set_last_late_rejection(last_late_rejection_);
}

bool Outbox::OnStatus(const Status& status, std::uint64_t received) {
  // Until the peer's exceptions have arrived, `acknowledged` would pass them off as deliveries.
  const bool acknowledges =
      status.acknowledged > acknowledged_ && status.last_exception <= received;
  if (acknowledges) Acknowledge(status.acknowledged);
  const bool frees = credit_.Update(status.freed);
  // The resume rule: send again from the first entry that the peer lacks.
  if (status.resend) sent_ = std::clamp(status.received, acknowledged_, sent_);
  Flush();
  return acknowledges || frees;
}

Outbox::Item* Outbox::FindItem(std::uint64_t seq) {
  return seq > acknowledged_ && seq <= last() ? &items_[seq - acknowledged_ - 1] : nullptr;
}

TF_HOT_PATH void Outbox::Acknowledge(std::uint64_t seq) {
  while (acknowledged_ < seq && !items_.empty()) {
    const bool is_overtaken = items_.front().is_overtaken;
    OutboundMessage message = std::move(items_.front().message);
    items_.pop_front();
    sent_ = std::max(sent_, ++acknowledged_);
    if (is_overtaken && message.on_outcome) {
      overtaken_.emplace(acknowledged_, std::move(message));
    } else {
      Finish(message, std::nullopt);
    }
  }
}

void Outbox::Finish(OutboundMessage& message, const std::optional<Error>& failure) {
  if (message.commits != 0) provisional_.erase(message.commits);
  message.offer = nullptr;  // So that whoever hears the outcome finds the room free.
  Decide(message, failure);
}

void Outbox::OnOvertaken(std::uint64_t seq) {
  if (Item* item = FindItem(seq)) item->is_overtaken = true;
}

void Outbox::OnDelivered(std::uint64_t seq) {
  if (Item* item = FindItem(seq)) item->is_overtaken = false;
  if (auto found = overtaken_.extract(seq)) Finish(found.mapped(), std::nullopt);
}

bool Outbox::Fail(std::uint64_t seq, const Error& failure) {
  if (auto found = overtaken_.extract(seq)) {
    Finish(found.mapped(), failure);
    return true;
  }
  Item* item = FindItem(seq);
  if (item == nullptr || !item->message.on_outcome) return false;
  Decide(item->message, failure);
  return true;
}

void Outbox::Withdraw(const Peer& peer, std::string_view why) {
  const auto give_up = [&](OutboundMessage message) {
    const PeerLost failure(fmt::format("{} {}, so {} may or may not have reached it",
                                       base::Quote(peer.name), why, message.header->Describe()));
    Finish(message, failure);
  };
  templates_.Clear();  // The peer may get a marker in place of the message that made one.
  bool any_offer = !std::exchange(provisional_, {}).empty() || !overtaken_.empty();
  for (auto& [seq, message] : std::exchange(overtaken_, {})) give_up(std::move(message));
  // By index: an outcome's handler may add entries.
  for (std::size_t i = 0; i < items_.size(); ++i) {  // NOLINT(modernize-loop-convert)
    if (items_[i].control) continue;
    any_offer = true;
    OutboundMessage message = std::exchange(items_[i].message, {});
    const MessageHeader& header = *message.header;
    auto entry = std::make_shared<pb::Entry>();
    pb::Withdrawn& marker = *entry->mutable_withdrawn();
    marker.set_request_id(header.request_id);
    marker.set_key(header.key);
    marker.set_cost(header.Cost());
    marker.set_call(message.call);
    items_[i].control = std::move(entry);
    items_[i].is_batched = false;
    give_up(std::move(message));
  }
  if (!any_offer) return;
  // A peer that already has a descriptor will not be sent the marker in its place.
  pb::Entry entry;
  entry.set_revoke_through(last());
  Send(std::move(entry));
}

}  // namespace tensorferry::protocol
