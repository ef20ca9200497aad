#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "protocol/inbox/receive_queue.h"
#include "protocol/tickets/ticket_calls.h"
#include "protocol/tickets/ticket_replies.h"

namespace tensorferry::protocol {

struct Node;

// Does what concerns several parts of a Node: it passes on what sessions receive, and runs cancels,
// timers and the close.
class Coordinator : public Session::Listener {
 public:
  explicit Coordinator(Node& node) : node_(node) {}

  // Call it after each batch of events. It runs the timers if they are due, sends what tickets owe,
  // and drops the sessions that are gone. Returns whether it should be called again at once.
  bool Advance();
  // Whether Advance has anything to do before `NextTick`.
  bool HasWork() const;
  Time NextTick();

  void Cancel(const std::string& request_id) { Cancel(request_id, 0); }

  // Tells each sender which of its messages are unread, and says goodbye to every peer. Each
  // session is gone once its peer has answered.
  void SayBye();
  // Ends every session, and drops every message and ticket.
  void Close();

  // Counts of messages and tickets.
  std::uint64_t expired() const;
  std::uint64_t cancelled() const { return cancelled_; }

 private:
  std::optional<Error> WhyUnwanted(const InboundMessage& message) override;
  void Deliver(InboundMessage&& message) override;
  TargetPlan PlanTargets(const InboundMessage& message) override;
  void OnArrival(const InboundMessage& message, Arrival arrival) override;
  void OnControl(Session& session, const pb::Entry& entry) override;
  void OnState(Session& session) override;

  void Tick();
  void Cancel(const std::string& request_id, PeerId told_by);

  Node& node_;
  std::uint64_t expired_tickets_ = 0;
  std::uint64_t cancelled_ = 0;
};

}  // namespace tensorferry::protocol
