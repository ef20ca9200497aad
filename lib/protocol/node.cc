#include "protocol/node.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/text.h"
#include "protocol/limits.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {
namespace {

constexpr std::size_t kMaxTrackedRequests = 131072;
// A request with more parties than this forgets the senders that have gone.
constexpr std::size_t kManyParties = 64;

// A lost peer's session is kept so that, should it return, it learns exactly what it missed.
constexpr std::size_t kMaxLostSessions = 256;
// Of a forgotten one, just enough is kept to know that something may have been missed.
constexpr std::size_t kMaxForgottenPeers = 16384;

}  // namespace

Node::Node(Profile self, Duration ttl, Host& host, Time now)
    : self_(std::move(self)),
      ttl_(ttl),
      host_(host),
      now_(now),
      tickets_(self_.peer.name, ttl),
      cancelled_(kMaxTrackedRequests, ttl),
      touched_(kMaxTrackedRequests, ttl),
      forgotten_(kMaxForgottenPeers, Duration::max()) {}

Node::~Node() = default;

void Node::Arm(Time when) { next_tick_ = std::min(next_tick_, when); }

void Node::Tick() {
  const Duration late = now_ > next_tick_ ? now_ - next_tick_ : Duration::zero();
  next_tick_ = base::kNever;
  inbox_.Expire(now_, [&](InboundMessage& letter) { Expire(letter); });
  counts_.expired += tickets_.Expire(now_);
  cancelled_.Expire(now_);
  touched_.Expire(now_);
  while (!kept_.empty() && kept_.front().expires <= now_) kept_.pop_front();
  for (const auto& [id, session] : sessions_) {
    if (late > session->ping_interval() && session->state() != PeerState::kLost)
      session->DiscountPause(late);
    Arm(session->Tick());
  }
  Arm(std::min({inbox_.next_expiry(), tickets_.next_expiry(), cancelled_.next_expiry(),
                touched_.next_expiry(), kept_.empty() ? base::kNever : kept_.front().expires}));
  ForgetOldestLost();
}

bool Node::Drain() {
  const bool any = any_gone_ || tickets_.has_decisions();
  for (const Tickets::Answer& answer : tickets_.TakeAnswers()) {
    SendAnswer(answer.caller.peer, answer.caller.epoch, answer.caller.ask.call, answer.failure);
  }
  for (Grant& grant : tickets_.TakeGrants()) host_.Serve(std::move(grant));
  if (std::exchange(any_gone_, false)) {
    std::erase_if(sessions_,
                  [](const auto& entry) { return entry.second->state() == PeerState::kGone; });
  }
  Arm(tickets_.next_expiry());
  return any;
}

Session* Node::Find(PeerId peer) const {
  const auto found = sessions_.find(peer);
  return found == sessions_.end() || found->second->state() == PeerState::kGone
             ? nullptr
             : found->second.get();
}

Session* Node::Find(PeerId peer, std::uint64_t epoch) const {
  Session* session = Find(peer);
  return session != nullptr && session->epoch() == epoch ? session : nullptr;
}

Session& Node::Open(const Profile& peer) {
  auto fresh =
      std::make_unique<Session>(self_, peer, ++last_epoch_, static_cast<Owner&>(*this), host_);
  Session& session = *fresh;
  sessions_[session.id()] = std::move(fresh);
  if (forgotten_.Find(std::to_string(session.id())) != nullptr) session.SuspectLoss(kWasForgotten);
  host_.OnPeer(session.profile(), PeerState::kOpening, {});
  return session;
}

void Node::Connect(const Profile& peer) {
  Session* session = Find(peer.peer.instance);
  ++activity_;
  ++counts_.connections;
  (session != nullptr ? *session : Open(peer)).Reconnected();
}

void Node::Receive(PeerId from, pb::Frame& frame, const Payload& chunk) {
  Session* session = Find(from);
  if (session == nullptr) return;
  if (session->IsSupersededBy(frame)) {
    // Lost rather than gone: the connection that brought this frame stays in use.
    session->End(PeerState::kLost, "has forgotten this endpoint");
    session = &Open(session->profile());
    session->SuspectLoss(kForgotUs);
  }
  if (session->Receive(frame, chunk)) ++activity_;
}

void Node::End(PeerId peer, PeerState state, std::string why) {
  if (Session* session = Find(peer)) session->End(state, std::move(why));
}

void Node::OnState(Session& session) {
  ++activity_;
  if (session.state() == PeerState::kGone) {
    any_gone_ = true;
    kept_.remove_if(
        [&](const KeptAnswer& kept) { return kept.answer.sender->instance == session.id(); });
    if (session.MayMissMessages()) forgotten_.Touch(std::to_string(session.id()), now_);
  }
  if (session.state() != PeerState::kUp) {
    tickets_.Forget(session.id());
    FailCalls(session);
  }
  host_.OnPeer(session.profile(), session.state(), session.why());
}

void Node::ForgetOldestLost() {
  if (sessions_.size() <= kMaxLostSessions) return;
  std::vector<Session*> lost;
  for (const auto& [id, session] : sessions_) {
    if (session->state() == PeerState::kLost) lost.push_back(session.get());
  }
  std::sort(lost.begin(), lost.end(),
            [](Session* a, Session* b) { return a->last_heard() > b->last_heard(); });
  for (std::size_t i = kMaxLostSessions; i < lost.size(); ++i)
    lost[i]->End(PeerState::kGone, lost[i]->why());
}

EntryId Node::Send(Session& session, Post post) {
  TF_CHECK(session.state() == PeerState::kUp && post.on_outcome);
  Touch(post.parcel.contents->request_id, session.id(), false);
  return {session.id(), session.epoch(), session.Send(std::move(post))};
}

void Node::Send(Session& session, const FailedSend& failed) {
  if (failed.many || failed.error.code() != ErrorCode::kCancelled) {
    Touch(failed.request_id, session.id(), false);
    session.Send(failed);
  } else if (Cancellation(failed.request_id)) {
    SendCancel(session, failed.request_id);
  }
}

std::optional<Error> Node::Screen(const InboundMessage& letter) {
  if (letter.call != 0 && FindCall(letter.call, letter.sender->instance) == nullptr) {
    return Cancelled("the reader has stopped waiting");
  }
  return Cancellation(letter.parcel.contents->request_id);
}

void Node::Deliver(InboundMessage letter) {
  ++activity_;
  const std::string_view request_id = letter.parcel.contents->request_id;
  const PeerId sender = letter.sender->instance;
  if (!letter.gap) host_.OnReceived(letter);
  if (letter.call != 0) {
    if (!letter.gap) Touch(request_id, sender, false);
    if (PendingCall* call = FindCall(letter.call, sender)) call->answer = std::move(letter);
  } else if (letter.gap &&
             (letter.gap->code() == ErrorCode::kCancelled || Cancellation(request_id))) {
    ++counts_.cancelled;
  } else {
    Touch(request_id, sender, true);
    const InboundMessage& added = inbox_.Add(std::move(letter), now_);
    Arm(inbox_.next_expiry());
    if (!added.many) return;
    ++counts_.unknown_losses;
    unknown_losses_.Add(added);
  }
}

void Node::ReturnCredit(InboundMessage& letter) {
  const auto cost = std::exchange(letter.credit, std::nullopt);
  Session* session = cost ? Find(letter.sender->instance, letter.epoch) : nullptr;
  if (session != nullptr) session->ReturnCredit(*cost);
}

std::optional<InboundMessage> Node::Take(const Filter& filter) {
  if (inbox_.next_expiry() <= now_)
    inbox_.Expire(now_, [&](InboundMessage& letter) { Expire(letter); });
  if (!unknown_losses_.empty() && filter.NamesRequestOrKey()) {
    if (auto gap = TakeUnknownLoss(filter)) return gap;
  }
  auto letter = inbox_.Take(filter);
  if (letter) ReturnCredit(*letter);
  return letter;
}

std::optional<InboundMessage> Node::TakeUnknownLoss(const Filter& filter) {
  if (inbox_.empty()) unknown_losses_.Expire(now_);
  const std::vector<Party>* parties = PartiesOf(filter.request_id.value_or(""));
  const auto has_sent = [&](PeerId peer) {
    return parties != nullptr && std::ranges::any_of(*parties, [&](const Party& party) {
             return party.peer == peer && party.is_sender;
           });
  };
  return unknown_losses_.Take(filter, inbox_.Peek(filter), has_sent, now_);
}

void Node::PutBack(InboundMessage letter) {
  if (Cancellation(letter.parcel.contents->request_id)) return;
  ++activity_;
  inbox_.PutBack(std::move(letter));
  Arm(inbox_.next_expiry());
}

void Node::ReportUnread(const InboundMessage& letter, const Error& error) {
  if (Session* session = Find(letter.sender->instance, letter.epoch))
    session->ReportUnread(letter.seq, error);
}

void Node::Expire(InboundMessage& letter) {
  ++counts_.expired;
  const Expired error(fmt::format("{} from {} expired unread at {} after {} (ttl)",
                                  letter.parcel.contents->Describe(),
                                  base::Quote(letter.sender->name), base::Quote(self_.peer.name),
                                  base::FormatDuration(letter.ttl)));
  letter.BecomeGap(error);
  ReportUnread(letter, error);
  ReturnCredit(letter);
}

std::size_t Node::Discard(std::string_view request_id) {
  std::size_t messages = 0;
  for (InboundMessage& letter : inbox_.TakeRequest(request_id)) {
    messages += letter.gap ? 0 : 1;
    ReturnCredit(letter);
  }
  return messages;
}

void Node::Touch(std::string_view request_id, PeerId peer, bool is_sender) {
  if (request_id.empty()) return;
  std::vector<Party>& parties = touched_.Touch(request_id, now_);
  Arm(touched_.next_expiry());
  if (const auto known = std::ranges::find(parties, peer, &Party::peer); known != parties.end()) {
    if (is_sender) *known = {peer, true};
    return;
  }
  const bool crowded = parties.size() >= kManyParties;
  std::erase_if(parties, [&](const Party& old) {
    const bool loss_to_report = old.is_sender && old.loss_reported == 0;
    return Find(old.peer) == nullptr && (crowded || !loss_to_report);
  });
  parties.push_back({peer, is_sender});
}

std::optional<Error> Node::Cancellation(std::string_view request_id) const {
  if (cancelled_.size() == 0 || cancelled_.Find(request_id) == nullptr) return std::nullopt;
  return Cancelled(fmt::format("request {} has been cancelled", base::Quote(request_id)));
}

void Node::Cancel(const std::string& request_id, PeerId told_by) {
  if (request_id.empty() || cancelled_.Find(request_id) != nullptr) return;
  ++activity_;
  cancelled_.Touch(request_id, now_);
  Arm(cancelled_.next_expiry());
  counts_.cancelled += Discard(request_id) + tickets_.DropRequest(request_id, now_);
  kept_.remove_if([&](const KeptAnswer& kept) {
    return kept.answer.parcel.contents->request_id == request_id;
  });
  for (const auto& [id, session] : sessions_) session->Rescreen();

  const std::vector<Party>* parties = PartiesOf(request_id);
  if (parties == nullptr) return;
  for (const Party& party : *parties) {
    if (Session* session = party.peer == told_by ? nullptr : Find(party.peer))
      SendCancel(*session, request_id);
  }
  touched_.Erase(request_id);
}

void Node::SendCancel(Session& session, const std::string& request_id) {
  pb::Entry entry;
  entry.mutable_cancel()->set_request_id(request_id);
  session.Send(std::move(entry));
}

void Node::SayBye() {
  inbox_.ForEachMessage([&](const InboundMessage& letter) {
    ReportUnread(letter, PeerLost(fmt::format("{} has closed without reading {}",
                                              base::Quote(self_.peer.name),
                                              letter.parcel.contents->Describe())));
  });
  inbox_ = Inbox();
  for (const auto& [id, session] : sessions_) {
    if (session->state() == PeerState::kGone) continue;
    session->SayBye();
    if (session->state() != PeerState::kUp) session->End(PeerState::kGone, std::string(kWeClosed));
  }
}

void Node::Close() {
  for (const auto& [id, session] : sessions_)
    session->End(PeerState::kGone, std::string(kWeClosed));
  Drain();
  inbox_ = Inbox();
  tickets_ = Tickets(self_.peer.name, Duration::zero());
}

}  // namespace tensorferry::protocol
