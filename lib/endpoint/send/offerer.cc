#include "endpoint/send/offerer.h"

#include <utility>

#include "base/yield.h"
#include "endpoint/tensors/stager.h"
#include "protocol/overtaking.h"

namespace tensorferry::internal {

ProvisionalOffer Offerer::OfferProvisionally(protocol::Session& to,
                                             const protocol::MessageHeader& header,
                                             const protocol::Region& payload) {
  const channel::Route::Choice choice =
      channels_.RouteTo(to.id())->Choose({payload.size, payload.kind, payload.origin}).value();
  const auto offer = choice.channel->MakeProvisionalOffer(to.id(), {&payload, 1});
  if (!offer) return {};
  return {offer, to.outbox().OfferProvisionally(offer, payload.size, header.request_id)};
}

protocol::OutboundMessage Offerer::Prepare(protocol::PeerId to, protocol::StagedMessage staged,
                                           bool exclusive, ProvisionalOffer provisional,
                                           base::Time started, protocol::OnOutcome on_outcome) {
  const protocol::Region& payload = staged.payload;
  const channel::Route::Choice choice =
      channels_.RouteTo(to)->Choose(channel::PayloadType::Of(payload)).value();
  if (payload.slot != nullptr && payload.slot->use.kind != "ticket")
    MarkUse(payload, {"sent", staged.header->request_id, to});

  if (protocol::IsSmallPayload(payload.size)) base::NoteSmallMessage(started);

  const bool waits_in_arena = !choice.channel->traits().lends &&
                              payload.origin == protocol::Origin::kSlot &&
                              payload.kind == protocol::MemoryKind::kArena;
  const auto unfetched = static_cast<std::int64_t>(waits_in_arena ? payload.size : 0);
  protocol::OutboundMessage message{.offer = std::move(provisional.offer),
                                    .commits = provisional.seq};
  if (!message.offer) message.offer = choice.channel->MakeOffer(to, payload.runs(), exclusive);
  if (unfetched != 0) staging_.AddUnfetched(unfetched);
  const TransferRecord transfer{choice.path, staged.header->layout.nbytes(), started};
  message.on_outcome = [this, transfer, unfetched, then = std::move(on_outcome)](
                           const std::optional<Error>& failure) TF_LOCKED {
    if (unfetched != 0) staging_.AddUnfetched(-unfetched);
    Count(transfer, failure);
    if (then) then(failure);
  };
  message.header = std::move(staged.header);
  return message;
}

void Offerer::Count(const TransferRecord& transfer, const std::optional<Error>& failure) {
  if (failure) return counters_.Count(failure->code());
  counters_.of(transfer.path).sent_bytes += transfer.bytes;
  counters_.of(transfer.path).transfers.Observe(sessions_.now() - transfer.started);
}

}  // namespace tensorferry::internal
