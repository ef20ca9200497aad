#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <string_view>

#include "protocol/request_table.h"

namespace tensorferry::protocol {

// This endpoint's calls to the owners of tickets.
class TicketCalls {
 public:
  TicketCalls(Context& context, const SessionTable& sessions, const RequestTable& requests)
      : context_(context), sessions_(sessions), requests_(requests) {}

  // Returns the call's id.
  std::uint64_t Start(Session& owner, TicketRequest request);
  // The answer, once there is one, which ends the call. A gap is its failure; a success with no
  // tensors has no header.
  std::optional<InboundMessage> TakeAnswer(std::uint64_t call);
  bool HasAnswer(std::uint64_t call) const { return calls_.at(call).answer.has_value(); }
  // For a get that `wants_arrivals`: how much of its answer has come, if that has grown.
  std::optional<Arrival> TakeArrival(std::uint64_t call);
  void Abandon(std::uint64_t call);
  // Keeps the answer to a get that its caller did not take, for the same get to find within `ttl`.
  // The owner has counted this reader, so it may have no other copy.
  void KeepForRetry(TicketRequest request, InboundMessage answer);

  bool IsWaiting(std::uint64_t call, PeerId owner) const;
  void OnAnswer(std::uint64_t call, PeerId owner, InboundMessage answer);
  // For a message that is about to be fetched, and may be an answer.
  TargetPlan PlanTargets(const InboundMessage& answer) const;
  void OnArrival(std::uint64_t call, PeerId owner, Arrival arrival);
  // The session is lost or gone.
  void OnOwnerLost(Session& owner);
  void OnCancel(std::string_view request_id);
  void Tick();

 private:
  struct Call {
    PeerId owner = 0;
    TicketRequest request;
    std::optional<InboundMessage> answer;
    std::optional<Arrival> arrival;
  };
  struct KeptAnswer {
    TicketRequest request;
    InboundMessage answer;
    Time expires;
  };

  Context& context_;
  const SessionTable& sessions_;
  const RequestTable& requests_;
  std::uint64_t last_call_ = 0;
  std::map<std::uint64_t, Call> calls_;
  std::list<KeptAnswer> kept_;  // Oldest first.
};

}  // namespace tensorferry::protocol
