#include "protocol/tickets/ticket_replies.h"

#include <utility>

#include "protocol/codec.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {

void TicketReplies::OnRequest(const Session& reader, const pb::TicketRequest& request) {
  try {
    tickets_.Handle({reader.id(), reader.epoch(), Decode(request), reader.peer().name},
                    context_.now);
  } catch (const Corrupt& error) {
    context_.host.OnMalformed(reader.id(), error.what());
    SendReply(reader.id(), reader.epoch(), request.call(), error);
  }
}

void TicketReplies::Drain() {
  for (const auto& [caller, failure] : tickets_.TakeAnswers())
    SendReply(caller.peer, caller.epoch, caller.request.call, failure);
  for (Grant& grant : tickets_.TakeGrants()) context_.host.Serve(std::move(grant));
}

void TicketReplies::SendReply(PeerId to, std::uint64_t epoch, std::uint64_t call,
                              const std::optional<Error>& failure) {
  Session* session = sessions_.Find(to, epoch);
  if (session == nullptr) return;
  pb::Entry entry;
  entry.mutable_ticket_reply()->set_call(call);
  if (failure) Encode(*failure, *entry.mutable_ticket_reply()->mutable_failure());
  session->outbox().Send(std::move(entry));
}

void TicketReplies::Reply(Session& reader, const Grant& grant, OutboundMessage message) {
  message.call = grant.call;
  message.counted = grant.counted;
  message.replaceable = grant.replaceable;
  message.on_outcome = [this, ticket = grant.ticket, peer = grant.reader,
                        exclusive = grant.exclusive,
                        then = std::move(message.on_outcome)](const std::optional<Error>& failure) {
    // A lost reader may have the tensors. If they were its alone, it may have written to them.
    const bool has_it = !failure || (exclusive && failure->code() == ErrorCode::kPeerLost);
    tickets_.EndGrant(ticket, peer, has_it, context_.now);
    if (then) then(failure);
  };
  requests_.Send(reader, std::move(message));
}

void TicketReplies::Deny(const Grant& grant, const Error& error) {
  tickets_.EndGrant(grant.ticket, grant.reader, false, context_.now);
  SendReply(grant.reader, grant.epoch, grant.call, error);
}

}  // namespace tensorferry::protocol
