#include "protocol/coordinator.h"

#include <algorithm>
#include <utility>

#include "base/hot_path.h"
#include "protocol/codec.h"
#include "protocol/limits.h"
#include "protocol/node.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {

bool Coordinator::Advance() {
  Context& context = node_.context;
  if (context.now >= context.bursts.next_due()) context.bursts.FlushDue(context.now);
  if (context.now >= context.next_tick) Tick();
  if (!HasWork()) return false;
  node_.ticket_replies.Drain();
  node_.sessions.DropGone();
  return true;
}

bool Coordinator::HasWork() const {
  return node_.tickets.has_decisions() || node_.sessions.any_gone();
}

Time Coordinator::NextTick() {
  Context& context = node_.context;
  context.TickBy(node_.tickets.next_expiry());
  return std::min(context.next_tick, context.bursts.next_due());
}

TF_RARE_PATH void Coordinator::Tick() {
  Context& context = node_.context;
  const Duration late = context.now - std::exchange(context.next_tick, base::kNever);
  node_.receive_queue.Tick();
  expired_tickets_ += node_.tickets.Expire(context.now);
  node_.requests.Tick();
  node_.ticket_calls.Tick();
  node_.sessions.Tick(late);
}

std::uint64_t Coordinator::expired() const {
  return expired_tickets_ + node_.receive_queue.expired();
}

std::optional<Error> Coordinator::WhyUnwanted(const InboundMessage& message) {
  if (message.call != 0 && !node_.ticket_calls.IsWaiting(message.call, message.sender->instance))
    return Cancelled("the reader has stopped waiting");
  return node_.requests.Cancellation(message.header->request_id);
}

TF_HOT_PATH void Coordinator::Deliver(InboundMessage&& message) {
  const std::string_view request_id = message.header->request_id;
  const PeerId sender = message.sender->instance;
  if (!message.gap) node_.context.host.OnReceived(message);
  if (const std::uint64_t call = message.call; call != 0) {
    if (!message.gap) node_.requests.AddParticipant(request_id, sender, false);
    node_.ticket_calls.OnAnswer(call, sender, std::move(message));
  } else if (message.gap && (message.gap->code() == ErrorCode::kCancelled ||
                             node_.requests.Cancellation(request_id))) {
    ++cancelled_;
  } else {
    node_.receive_queue.Add(std::move(message));
  }
}

TF_RARE_PATH TargetPlan Coordinator::PlanTargets(const InboundMessage& message) {
  return node_.ticket_calls.PlanTargets(message);
}

void Coordinator::OnArrival(const InboundMessage& message, Arrival arrival) {
  node_.ticket_calls.OnArrival(message.call, message.sender->instance, std::move(arrival));
}

void Coordinator::OnControl(Session& session, const pb::Entry& entry) {
  if (entry.has_cancel() && entry.cancel().request_id().size() <= kMaxNameBytes) {
    Cancel(entry.cancel().request_id(), session.id());
  } else if (entry.has_ticket_reply()) {
    const pb::TicketReply& reply = entry.ticket_reply();
    InboundMessage answer;
    if (reply.has_failure()) answer.gap = Decode(reply.failure());
    node_.ticket_calls.OnAnswer(reply.call(), session.id(), std::move(answer));
  } else if (entry.has_ticket_request()) {
    node_.ticket_replies.OnRequest(session, entry.ticket_request());
  } else {
    node_.context.host.OnMalformed(session.id(), "an entry is of no known kind");
  }
}

void Coordinator::OnState(Session& session) {
  node_.context.host.Wake({Topic::Kind::kEverything});
  if (session.state() == PeerState::kGone) node_.sessions.OnGone(session);
  if (session.state() != PeerState::kUp) {
    node_.tickets.Forget(session.id());
    node_.ticket_calls.OnOwnerLost(session);
  }
  node_.context.host.OnPeer(session.profile(), session.state(), session.why());
}

void Coordinator::Cancel(const std::string& request_id, PeerId told_by) {
  if (!node_.requests.MarkCancelled(request_id)) return;
  node_.context.host.Wake({Topic::Kind::kRequest, request_id});
  node_.context.host.Wake({Topic::Kind::kProgress});
  cancelled_ += node_.receive_queue.Discard(request_id);
  cancelled_ += node_.tickets.DropRequest(request_id, node_.context.now);
  node_.ticket_calls.OnCancel(request_id);
  for (const auto& [id, session] : node_.sessions.all()) session->AbortUnwanted();
  node_.requests.ForwardCancel(request_id, told_by);
}

void Coordinator::SayBye() {
  node_.receive_queue.Clear();
  for (const auto& [id, session] : node_.sessions.all()) {
    if (session->state() == PeerState::kGone) continue;
    session->SayBye();
    if (session->state() != PeerState::kUp) session->End(PeerState::kGone, std::string(kWeClosed));
  }
}

void Coordinator::Close() {
  for (const auto& [id, session] : node_.sessions.all())
    session->End(PeerState::kGone, std::string(kWeClosed));
  node_.ticket_replies.Drain();
  node_.sessions.DropGone();
  node_.receive_queue.Clear();
  node_.tickets = Tickets(node_.context.self.peer.name, Duration::zero());
}

}  // namespace tensorferry::protocol
