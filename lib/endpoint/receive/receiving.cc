#include "endpoint/receive/receiving.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace tensorferry::internal {

RecvWait::RecvWait(Engine& engine, const RecvOptions& options, bool endless)
    : MessageWait(engine),
      options_(options),
      endless_(endless),
      filter_{.request_id = options.request_id, .key = options.key} {
  if (!options.sender) return;
  const Destination& sender = sender_.emplace(*options.sender, engine.self().group);
  filter_.sender_name = sender.name();
  filter_.sender = [&sender, &engine](const Peer& peer) { return sender.Matches(engine, peer); };
}

std::optional<protocol::InboundMessage> RecvWait::Take() {
  engine().RequirePhase();
  protocol::Node& node = engine().node();
  if (!since_) since_ = engine().directory().clock();
  const std::uint64_t since = *since_;
  if (const auto cancelled =
          filter_.request_id ? node.Cancellation(*filter_.request_id) : std::nullopt) {
    cancelled->Raise();
  }
  if (auto letter = node.Take(filter_)) return letter;
  if (sender_) {
    RequireSender(*sender_, since);
  } else if (filter_.request_id) {
    RequireSendersOfRequest(*filter_.request_id, since);
  }
  return std::nullopt;
}

void RecvWait::Return(protocol::InboundMessage letter) {
  engine().node().PutBack(std::move(letter));
}

void RecvWait::RequireSender(const Destination& sender, std::uint64_t since) {
  const PeerTable::Departure* loss = nullptr;
  if (sender.instance() == 0) {
    loss = engine().directory().TakeLoss(filter_.sender, since);
    if (loss == nullptr) return;
  } else {
    const protocol::Session* session = engine().node().Find(sender.instance());
    if (session != nullptr && session->state() != protocol::PeerState::kLost) return;
    loss = engine().directory().FindDeparture(filter_.sender);
  }
  throw PeerLost(fmt::format("nothing more has come from {}, which {}", sender.Quoted(),
                             loss != nullptr ? loss->why : "has gone"));
}

// A loss is reported to all who were waiting, and otherwise once. A sender that closed in good
// order may just have done its part, so that ends only a wait that nothing else is known to end.
void RecvWait::RequireSendersOfRequest(std::string_view request_id, std::uint64_t since) {
  using Party = protocol::Node::Party;
  protocol::Node& node = engine().node();
  std::vector<Party>* known = node.PartiesOf(request_id);
  const std::span<Party> parties = known != nullptr ? std::span(*known) : std::span<Party>();
  for (const Party& party : parties) {
    if (party.is_sender && std::ranges::count(request_senders_, party.peer) == 0)
      request_senders_.push_back(party.peer);
  }
  const auto is_there = [&](protocol::PeerId peer) {
    const protocol::Session* session = node.Find(peer);
    return session != nullptr && session->state() != protocol::PeerState::kLost;
  };
  std::optional<Error> failure;
  for (const protocol::PeerId peer : request_senders_) {
    if (is_there(peer)) continue;
    const PeerTable::Departure* loss =
        engine().directory().FindDeparture([&](const Peer& gone) { return gone.instance == peer; });
    const bool closed = loss == nullptr || loss->why == protocol::kHasClosed;
    if (closed && (!endless_ || std::ranges::any_of(request_senders_, is_there))) continue;
    const std::uint64_t when = loss != nullptr ? loss->when : 1;
    const auto party = std::ranges::find(parties, peer, &Party::peer);
    const bool unreported = party != parties.end() && party->loss_reported < when;
    if (unreported) party->loss_reported = when;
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
                             base::Quote(engine().self().name),
                             base::FormatDuration(options_.timeout.value_or(Duration::zero())),
                             engine().node().inbox().Describe()));
}

}  // namespace tensorferry::internal
