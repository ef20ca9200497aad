#include "protocol/request_table.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/hot_path.h"
#include "base/text.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {
namespace {

constexpr std::size_t kMaxTrackedRequests = 131072;
// A request with more participants than this forgets the senders that have gone.
constexpr std::size_t kManyParticipants = 64;

void SendCancel(Session& session, const std::string& request_id) {
  pb::Entry entry;
  entry.mutable_cancel()->set_request_id(request_id);
  session.outbox().Send(std::move(entry));
}

}  // namespace

RequestTable::RequestTable(Context& context, const SessionTable& sessions)
    : context_(context),
      sessions_(sessions),
      cancelled_(kMaxTrackedRequests, context.ttl),
      participants_(kMaxTrackedRequests, context.ttl) {}

TF_HOT_PATH EntryId RequestTable::Send(Session& session, OutboundMessage&& message) {
  TF_CHECK(session.state() == PeerState::kUp && message.on_outcome);
  AddParticipant(message.header->request_id, session.id(), false);
  return {session.id(), session.epoch(), session.outbox().Send(std::move(message))};
}

void RequestTable::Send(Session& session, const FailedSend& failed) {
  if (!failed.many && Cancellation(failed.request_id)) {
    SendCancel(session, failed.request_id);
  } else if (failed.many || failed.error.code() != ErrorCode::kCancelled) {
    AddParticipant(failed.request_id, session.id(), false);
    session.outbox().Send(failed);
  }
}

void RequestTable::AddParticipant(std::string_view request_id, PeerId peer, bool is_sender) {
  if (request_id.empty()) return;
  std::vector<Participant>& all = participants_.Touch(request_id, context_.now);
  context_.TickBy(participants_.next_expiry());
  if (const auto known = std::ranges::find(all, peer, &Participant::peer); known != all.end()) {
    if (is_sender) *known = {peer, true};
    return;
  }
  AddNewParticipant(all, {peer, is_sender});
}

TF_RARE_PATH void RequestTable::AddNewParticipant(std::vector<Participant>& all,
                                                  Participant added) const {
  const bool crowded = all.size() >= kManyParticipants;
  std::erase_if(all, [&](const Participant& old) {
    const bool loss_to_report = old.is_sender && old.loss_reported == 0;
    return sessions_.Find(old.peer) == nullptr && (crowded || !loss_to_report);
  });
  all.push_back(added);
}

TF_RARE_PATH std::optional<Error> RequestTable::FindCancellation(
    std::string_view request_id) const {
  if (cancelled_.Find(request_id) == nullptr) return std::nullopt;
  return Cancelled(fmt::format("request {} has been cancelled", base::Quote(request_id)));
}

bool RequestTable::MarkCancelled(std::string_view request_id) {
  if (request_id.empty() || cancelled_.Find(request_id) != nullptr) return false;
  ++cancels_;
  cancelled_.Touch(request_id, context_.now);
  context_.TickBy(cancelled_.next_expiry());
  return true;
}

void RequestTable::ForwardCancel(const std::string& request_id, PeerId told_by) {
  const std::vector<Participant>* all = ParticipantsOf(request_id);
  if (all == nullptr) return;
  for (const Participant& participant : *all) {
    Session* session = participant.peer == told_by ? nullptr : sessions_.Find(participant.peer);
    if (session != nullptr) SendCancel(*session, request_id);
  }
  participants_.Erase(request_id);
}

void RequestTable::Tick() {
  cancelled_.Expire(context_.now);
  participants_.Expire(context_.now);
  context_.TickBy(std::min(cancelled_.next_expiry(), participants_.next_expiry()));
}

}  // namespace tensorferry::protocol
