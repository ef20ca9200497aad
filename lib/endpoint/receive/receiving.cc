#include "endpoint/receive/receiving.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/hot_path.h"
#include "base/text.h"

namespace tensorferry::internal {
namespace {

// The request comes first, since its cancel and its other senders concern the wait too.
Topic TopicOf(const protocol::Filter& filter) {
  if (filter.request_id) return {Topic::Kind::kRequest, *filter.request_id};
  if (filter.key) return {Topic::Kind::kKey, *filter.key};
  if (filter.sender_name) return {Topic::Kind::kSender, *filter.sender_name};
  return {Topic::Kind::kMessage};
}

}  // namespace

RecvWait::RecvWait(ReceiveContext& context, const RecvOptions& options, bool endless)
    : MessageWait(context),
      options_(options),
      endless_(endless),
      filter_{.request_id = options.request_id, .key = options.key} {
  if (options.sender) {
    const Destination& sender = sender_.emplace(*options.sender, context.state.self.group);
    filter_.sender_name = sender.name();
    filter_.sender = [&sender, &context](const Peer& peer)
                         TF_LOCKED { return context.finder.Matches(sender, peer); };
  }
  topic_ = TopicOf(filter_);
}

std::optional<protocol::InboundMessage> RecvWait::Take() {
  context_.state.RequirePhase();
  if (!since_) since_ = context_.peers.clock();
  const std::uint64_t since = *since_;
  if (const auto cancelled =
          filter_.request_id ? context_.requests.Cancellation(*filter_.request_id) : std::nullopt) {
    cancelled->Raise();
  }
  std::optional<protocol::InboundMessage> message = context_.queue.Take(filter_);
  if (message) return message;
  if (sender_) {
    RequireSender(*sender_, since);
  } else if (filter_.request_id) {
    RequireSendersOfRequest(*filter_.request_id, since);
  }
  return message;
}

void RecvWait::Return(protocol::InboundMessage message) {
  context_.queue.PutBack(std::move(message));
}

TF_RARE_PATH void RecvWait::RequireSender(const Destination& sender, std::uint64_t since) {
  const PeerTable::Departure* loss = nullptr;
  if (sender.instance() == 0) {
    loss = context_.peers.TakeLoss(filter_.sender, since);
    if (loss == nullptr) return;
  } else {
    const protocol::Session* session = context_.sessions.Find(sender.instance());
    if (session != nullptr && session->state() != protocol::PeerState::kLost) return;
    loss = context_.peers.FindDeparture(filter_.sender);
  }
  throw PeerLost(fmt::format("nothing more has come from {}, which {}", sender.Quoted(),
                             loss != nullptr ? loss->why : "has gone"));
}

// A loss is reported to all who were waiting, and otherwise once. A sender that closed in good
// order may just have done its part, so that ends only a wait that nothing else is known to end.
TF_RARE_PATH void RecvWait::RequireSendersOfRequest(std::string_view request_id,
                                                    std::uint64_t since) {
  using Participant = protocol::RequestTable::Participant;
  std::vector<Participant>* known = context_.requests.ParticipantsOf(request_id);
  const std::span<Participant> participants =
      known != nullptr ? std::span(*known) : std::span<Participant>();
  for (const Participant& participant : participants) {
    if (participant.is_sender && std::ranges::count(request_senders_, participant.peer) == 0)
      request_senders_.push_back(participant.peer);
  }
  const auto is_there = [&](protocol::PeerId peer) TF_LOCKED {
    const protocol::Session* session = context_.sessions.Find(peer);
    return session != nullptr && session->state() != protocol::PeerState::kLost;
  };
  std::optional<Error> failure;
  for (const protocol::PeerId peer : request_senders_) {
    if (is_there(peer)) continue;
    const PeerTable::Departure* loss =
        context_.peers.FindDeparture([&](const Peer& gone) { return gone.instance == peer; });
    const bool closed = loss == nullptr || loss->why == protocol::kHasClosed;
    if (closed && (!endless_ || std::ranges::any_of(request_senders_, is_there))) continue;
    const std::uint64_t when = loss != nullptr ? loss->when : 1;
    const auto participant = std::ranges::find(participants, peer, &Participant::peer);
    const bool unreported = participant != participants.end() && participant->loss_reported < when;
    if (unreported) participant->loss_reported = when;
    if (!unreported && when <= since) continue;
    failure = PeerLost(fmt::format("nothing more of request {} has come from {}, which {}",
                                   base::Quote(request_id),
                                   loss != nullptr ? base::Quote(loss->peer.name) : "its sender",
                                   loss != nullptr ? loss->why : "has gone"));
  }
  if (failure) failure->Raise();
}

Error RecvWait::ExplainTimeout() {
  std::string wanted = "no message";
  if (options_.request_id) wanted += " of request " + base::Quote(*options_.request_id);
  if (options_.key) wanted += " with key " + base::Quote(*options_.key);
  if (sender_) wanted += " from " + sender_->Quoted();
  return Timeout(fmt::format("{} reached {} within {}; {}", wanted,
                             base::Quote(context_.state.self.name),
                             base::FormatDuration(options_.timeout.value_or(Duration::zero())),
                             context_.queue.inbox().Describe()));
}

}  // namespace tensorferry::internal
