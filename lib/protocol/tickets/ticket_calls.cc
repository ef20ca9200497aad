// The Node's calls between a ticket's reader and its owner.

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "protocol/codec.h"
#include "protocol/limits.h"
#include "protocol/node.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {
namespace {

constexpr std::size_t kMaxKeptAnswers = 4096;

bool IsSameGet(const Ask& a, const Ask& b) {
  return a.verb == b.verb && a.ticket == b.ticket && a.key == b.key &&
         std::ranges::equal(a.select, b.select, [](const Selection& x, const Selection& y) {
           return x.name == y.name && x.begin == y.begin && x.end == y.end;
         });
}

void SendAsk(Session& session, const Ask& ask) {
  pb::Entry entry;
  Encode(ask, *entry.mutable_ask());
  session.Send(std::move(entry));
}

}  // namespace

std::uint64_t Node::Call(Session& session, Ask ask) {
  ask.call = ++last_call_;
  PendingCall& call = calls_[ask.call] = {session.id(), std::move(ask)};
  kept_.remove_if([&](KeptAnswer& kept) {
    if (call.answer || kept.answer.sender->instance != session.id()) return false;
    if (IsSameGet(kept.ask, call.ask)) call.answer = std::move(kept.answer);
    return call.answer || (call.ask.verb == Ask::Verb::kDrop && call.ask.ticket == kept.ask.ticket);
  });
  if (!call.answer) SendAsk(session, call.ask);
  return last_call_;
}

void Node::KeepForRetry(Ask ask, InboundMessage answer) {
  if (answer.gap || !answer.counted || Find(answer.sender->instance) == nullptr ||
      Cancellation(answer.parcel.contents->request_id)) {
    return;
  }
  if (kept_.size() >= kMaxKeptAnswers) kept_.pop_front();
  kept_.push_back({std::move(ask), std::move(answer), base::After(now_, ttl_)});
  Arm(kept_.back().expires);
}

// The call, if it is still waiting for `owner`.
Node::PendingCall* Node::FindCall(std::uint64_t call, PeerId owner) {
  const auto found = calls_.find(call);
  if (found == calls_.end() || found->second.owner != owner || found->second.answer) return nullptr;
  return &found->second;
}

std::optional<InboundMessage> Node::TakeAnswer(std::uint64_t call) {
  const auto found = calls_.find(call);
  if (found == calls_.end() || !found->second.answer) return std::nullopt;
  return std::move(calls_.extract(found).mapped().answer);
}

void Node::Abandon(std::uint64_t call) {
  const auto abandoned = calls_.extract(call);
  if (abandoned.empty()) return;
  auto& [owner, ask, answer] = abandoned.mapped();
  if (answer) return KeepForRetry(std::move(ask), std::move(*answer));
  if (Session* session = Find(owner)) {
    SendAsk(*session, {.verb = Ask::Verb::kForget, .call = call});
    session->Rescreen();
  }
}

void Node::FailCalls(Session& session) {
  for (auto& [id, call] : calls_) {
    if (call.owner != session.id() || call.answer) continue;
    call.answer.emplace().gap = PeerLost(
        fmt::format("the ticket's owner {} {}", base::Quote(session.peer().name), session.why()));
    // The owner may not have lost us, or may yet get the Ask.
    SendAsk(session, {.verb = Ask::Verb::kForget, .call = id});
  }
}

void Node::Control(Session& session, const pb::Entry& entry) {
  if (entry.has_cancel() && entry.cancel().request_id().size() <= kMaxNameBytes) {
    Cancel(entry.cancel().request_id(), session.id());
  } else if (entry.has_answer()) {
    PendingCall* call = FindCall(entry.answer().call(), session.id());
    if (call == nullptr) return;
    InboundMessage& answer = call->answer.emplace();
    if (entry.answer().has_failure()) answer.gap = Decode(entry.answer().failure());
  } else if (entry.has_ask()) {
    try {
      tickets_.Handle({session.id(), session.epoch(), Decode(entry.ask())}, now_);
    } catch (const Corrupt& error) {
      host_.OnMalformed(session.peer(), error.what());
      SendAnswer(session.id(), session.epoch(), entry.ask().call(), error);
    }
  } else {
    host_.OnMalformed(session.peer(), "an entry is of no known kind");
  }
}

void Node::SendAnswer(PeerId to, std::uint64_t epoch, std::uint64_t call,
                      const std::optional<Error>& failure) {
  Session* session = Find(to, epoch);
  if (session == nullptr) return;
  pb::Entry entry;
  entry.mutable_answer()->set_call(call);
  if (failure) Encode(*failure, *entry.mutable_answer()->mutable_failure());
  session->Send(std::move(entry));
}

void Node::Reply(Session& session, const Grant& grant, Post post) {
  post.call = grant.call;
  post.counted = grant.counted;
  post.on_outcome = [this, ticket = grant.ticket, reader = grant.reader,
                     exclusive = grant.exclusive,
                     then = std::move(post.on_outcome)](const std::optional<Error>& failure) {
    // A lost reader may have the tensors. If they were its alone, it may have written to them.
    const bool has_it = !failure || (exclusive && failure->code() == ErrorCode::kPeerLost);
    tickets_.Settle(ticket, reader, has_it, now_);
    if (then) then(failure);
  };
  Send(session, std::move(post));
}

void Node::Deny(const Grant& grant, const Error& error) {
  tickets_.Settle(grant.ticket, grant.reader, false, now_);
  SendAnswer(grant.reader, grant.epoch, grant.call, error);
}

}  // namespace tensorferry::protocol
