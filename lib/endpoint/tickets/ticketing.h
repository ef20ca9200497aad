#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "endpoint/receive/message_wait.h"
#include "endpoint/send/offerer.h"
#include "endpoint/tensors/stager.h"
#include "protocol/tickets/ticket_replies.h"

// The owner's side of tickets. The reader's is in ticket_call.h.
namespace tensorferry::internal {

struct TicketContext {
  const EndpointState& state;
  EventLoop& loop;
  io::TaskQueues& task_queues;
  Stager& stager;
  Offerer& offerer;
  ReceiveContext& reader;  // For renewing and dropping the tickets of others.
  const PeerFinder& finder TF_UNDER_LOCK;
  const channel::ChannelSet& channels TF_UNDER_LOCK;
  const protocol::RequestTable& requests TF_UNDER_LOCK;
  protocol::Tickets& tickets TF_UNDER_LOCK;
  protocol::TicketReplies& replies TF_UNDER_LOCK;
};

std::string Put(TicketContext& context, TensorList tensors, const PutOptions& options);
void Renew(TicketContext& context, std::string_view ticket, std::optional<Duration> ttl,
           std::optional<Duration> timeout);
void Drop(TicketContext& context, std::string_view ticket, std::optional<Duration> timeout);

// Answers a get.
void ServeGrant(TicketContext& context, protocol::Grant grant) TF_LOCKED;

}  // namespace tensorferry::internal
