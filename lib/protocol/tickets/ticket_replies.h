#pragma once

#include <cstdint>
#include <optional>

#include "protocol/request_table.h"
#include "protocol/tickets/tickets.h"

namespace tensorferry::protocol {

// Carries readers' requests to this endpoint's tickets, and the replies back.
class TicketReplies {
 public:
  TicketReplies(Context& context, const SessionTable& sessions, RequestTable& requests,
                Tickets& tickets)
      : context_(context), sessions_(sessions), requests_(requests), tickets_(tickets) {}

  void OnRequest(const Session& reader, const pb::TicketRequest& request);
  // Sends what the tickets have decided, and gives their grants to the host.
  void Drain();

  // Each Grant ends in one of these.
  void Reply(Session& reader, const Grant& grant, OutboundMessage message);
  void Deny(const Grant& grant, const Error& error);

 private:
  void SendReply(PeerId to, std::uint64_t epoch, std::uint64_t call,
                 const std::optional<Error>& failure);

  Context& context_;
  const SessionTable& sessions_;
  RequestTable& requests_;
  Tickets& tickets_;
};

}  // namespace tensorferry::protocol
