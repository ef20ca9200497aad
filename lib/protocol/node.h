#pragma once

#include "protocol/coordinator.h"

namespace tensorferry::protocol {

// The parts of one endpoint's protocol, wired together. Their owner gives each of its own parts
// just those that it needs.
//
// None does I/O, reads a clock or takes a lock. The host sets `context.now`, makes calls on one
// thread at a time, and then calls `coordinator.Advance`.
struct Node {
  // `self` must outlive it.
  Node(const Profile& self, Duration ttl, Host& host, Channels& channels, Time now)
      : context{self, ttl, host, channels, now} {}
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  Context context;
  Coordinator coordinator{*this};
  SessionTable sessions{context, coordinator};
  RequestTable requests{context, sessions};
  ReceiveQueue receive_queue{context, sessions, requests};
  Tickets tickets{context.self.peer.name, context.ttl};
  TicketReplies ticket_replies{context, sessions, requests, tickets};
  TicketCalls ticket_calls{context, sessions, requests};
};

}  // namespace tensorferry::protocol
