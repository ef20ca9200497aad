#include "endpoint/send/offerer.h"

#include <utility>

#include "base/yield.h"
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
      channels_.RouteTo(to)->Choose({payload.size, payload.kind, payload.origin}).value();
  if (payload.slot != nullptr && payload.slot->use.kind != "ticket")
    payload.slot->use = {"sent", staged.header->request_id, to};

  if (protocol::IsSmallPayload(payload.size)) base::NoteSmallMessage(started);

  const bool waits_in_arena = !choice.channel->traits().lends &&
                              payload.origin == protocol::Origin::kSlot &&
                              payload.kind == protocol::MemoryKind::kArena;
  const auto unfetched = static_cast<std::int64_t>(waits_in_arena ? payload.size : 0);
  protocol::OutboundMessage message{.offer = std::move(provisional.offer),
                                    .commits = provisional.seq};
  if (!message.offer) message.offer = choice.channel->MakeOffer(to, {&payload, 1}, exclusive);
  if (unfetched != 0) staging_.AddUnfetched(unfetched);
  message.on_outcome =
      [this, path = choice.path, started, unfetched, bytes = staged.header->layout.nbytes(),
       then = std::move(on_outcome)](const std::optional<Error>& failure) TF_LOCKED {
        if (unfetched != 0) staging_.AddUnfetched(-unfetched);
        if (failure) {
          counters_.Count(failure->code());
        } else {
          counters_.of(path).sent_bytes += bytes;
          counters_.of(path).transfers.Observe(sessions_.now() - started);
        }
        if (then) then(failure);
      };
  message.header = std::move(staged.header);
  return message;
}

}  // namespace tensorferry::internal
