#include "protocol/tickets/ticket_calls.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/hot_path.h"
#include "base/text.h"
#include "protocol/codec.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::protocol {
namespace {

constexpr std::size_t kMaxKeptAnswers = 4096;

bool IsSameGet(const TicketRequest& a, const TicketRequest& b) {
  return a.verb == b.verb && a.ticket == b.ticket && a.key == b.key && a.select == b.select;
}

// Then the owner is asked first, and the kept answer serves only if the key has ended.
bool MayBeOutdated(const TicketRequest& request, const InboundMessage& answer) {
  return request.ticket == 0 && answer.replaceable;
}

void SendRequest(Session& session, const TicketRequest& request) {
  pb::Entry entry;
  Encode(request, *entry.mutable_ticket_request());
  session.outbox().Send(std::move(entry));
}

}  // namespace

std::uint64_t TicketCalls::Start(Session& owner, TicketRequest request) {
  request.call = ++last_call_;
  Call& call = calls_[last_call_] = {owner.id(), std::move(request)};
  kept_.remove_if([&](KeptAnswer& kept) {
    if (call.answer || kept.answer.sender->instance != owner.id()) return false;
    if (IsSameGet(kept.request, call.request) && !MayBeOutdated(kept.request, kept.answer))
      call.answer = std::move(kept.answer);
    return call.answer || (call.request.verb == TicketRequest::Verb::kDrop &&
                           call.request.ticket == kept.request.ticket);
  });
  if (!call.answer) SendRequest(owner, call.request);
  return last_call_;
}

std::optional<InboundMessage> TicketCalls::TakeAnswer(std::uint64_t call) {
  const auto found = calls_.find(call);
  if (found == calls_.end() || !found->second.answer) return std::nullopt;
  return std::move(calls_.extract(found).mapped().answer);
}

void TicketCalls::Abandon(std::uint64_t call) {
  const auto abandoned = calls_.extract(call);
  if (abandoned.empty()) return;
  auto& [owner, request, answer, arrival] = abandoned.mapped();
  if (answer) return KeepForRetry(std::move(request), std::move(*answer));
  if (Session* session = sessions_.Find(owner)) {
    SendRequest(*session, {.verb = TicketRequest::Verb::kForget, .call = call});
    session->AbortUnwanted();
  }
}

void TicketCalls::KeepForRetry(TicketRequest request, InboundMessage answer) {
  if (answer.gap || !answer.counted || sessions_.Find(answer.sender->instance) == nullptr ||
      requests_.Cancellation(answer.header->request_id)) {
    return;
  }
  if (kept_.size() >= kMaxKeptAnswers) kept_.pop_front();
  kept_.push_back({std::move(request), std::move(answer), base::After(context_.now, context_.ttl)});
  context_.TickBy(kept_.back().expires);
}

bool TicketCalls::IsWaiting(std::uint64_t call, PeerId owner) const {
  const auto found = calls_.find(call);
  return found != calls_.end() && found->second.owner == owner && !found->second.answer;
}

TF_RARE_PATH void TicketCalls::OnAnswer(std::uint64_t call, PeerId owner, InboundMessage answer) {
  if (!IsWaiting(call, owner)) return;
  const TicketRequest& request = calls_.at(call).request;
  kept_.remove_if([&](KeptAnswer& kept) {
    if (!MayBeOutdated(kept.request, kept.answer) || kept.answer.sender->instance != owner ||
        request.ticket != 0 || kept.request.key != request.key)
      return false;
    if (!answer.gap) return answer.header != nullptr;
    if (answer.gap->code() != ErrorCode::kExpired || !IsSameGet(kept.request, request))
      return false;
    answer = std::move(kept.answer);
    return true;
  });
  calls_.at(call).answer = std::move(answer);
  context_.host.Wake({.kind = Topic::Kind::kTicketCall, .number = call});
}

// Our own room is needed for an answer that may have to be kept for a retry, and for bytes that a
// checksum has yet to pass.
TargetPlan TicketCalls::PlanTargets(const InboundMessage& answer) const {
  if (!IsWaiting(answer.call, answer.sender->instance) || answer.counted || answer.header->checksum)
    return {};
  const TicketRequest& request = calls_.at(answer.call).request;
  const Layout& layout = answer.header->layout;
  const auto fits = [&](const auto& target) {
    const auto index = layout.Find(target.first);
    return index && FormOf(layout[*index].dtype, layout[*index].shape) == target.second;
  };
  auto targets = request.lent_targets.lock();
  if (!targets || targets->empty() || !std::ranges::all_of(request.targets, fits)) return {};
  return {layout, std::move(targets)};
}

void TicketCalls::OnArrival(std::uint64_t call, PeerId owner, Arrival arrival) {
  if (!IsWaiting(call, owner) || !calls_.at(call).request.wants_arrivals) return;
  calls_.at(call).arrival = std::move(arrival);
  context_.host.Wake({.kind = Topic::Kind::kTicketCall, .number = call});
}

std::optional<Arrival> TicketCalls::TakeArrival(std::uint64_t call) {
  return std::exchange(calls_.at(call).arrival, std::nullopt);
}

void TicketCalls::OnOwnerLost(Session& owner) {
  if (owner.state() == PeerState::kGone) {
    kept_.remove_if(
        [&](const KeptAnswer& kept) { return kept.answer.sender->instance == owner.id(); });
  }
  for (auto& [id, call] : calls_) {
    if (call.owner != owner.id() || call.answer) continue;
    call.answer.emplace().gap = PeerLost(
        fmt::format("the ticket's owner {} {}", base::Quote(owner.peer().name), owner.why()));
    // The owner may not have lost us, or may yet get the request.
    SendRequest(owner, {.verb = TicketRequest::Verb::kForget, .call = id});
  }
}

void TicketCalls::OnCancel(std::string_view request_id) {
  kept_.remove_if(
      [&](const KeptAnswer& kept) { return kept.answer.header->request_id == request_id; });
}

void TicketCalls::Tick() {
  while (!kept_.empty() && kept_.front().expires <= context_.now) kept_.pop_front();
  if (!kept_.empty()) context_.TickBy(kept_.front().expires);
}

}  // namespace tensorferry::protocol
