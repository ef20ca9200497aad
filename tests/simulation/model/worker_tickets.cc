// A Worker's tickets, and its calls to those of others.

#include <algorithm>
#include <iterator>
#include <utility>

#include "simulation/model/worker.h"

namespace tensorferry::simulation {

using protocol::TicketRequest;

void Worker::Put(const std::optional<std::string>& key) {
  const std::string& request_id = world_.Pick(kRequests);
  if (node().requests.Cancellation(request_id)) return;
  const auto header = NewHeader(request_id);
  header->key = key.value_or("");
  protocol::Tickets::Terms terms{.keyed = key.has_value(), .ttl = world_.UpTo(2 * kPeerTimeout)};
  if (world_.Percent(80)) terms.readers = 1 + world_.Below(2);
  try {
    const std::uint64_t id = node().tickets.Put({header, Stage(*header)}, terms, world_.now());
    world_.Trace("{} puts payload {} as ticket {} with key '{}'", process_.id(), header->meta, id,
                 header->key);
    board_.tickets.push_back({process_.id(), id, TagOf(*header), terms.readers == 1U});
  } catch (const InvalidArgument&) {
    world_.Count("key in use");
  }
}

void Worker::Call(PeerId owner) {
  TicketRequest request;
  if (board_.tickets.empty() || world_.Percent(30)) {
    request.key = world_.Pick(kKeys);
  } else {
    // The newest tickets are the likeliest to be alive.
    const auto age = world_.Below(std::min<std::size_t>(board_.tickets.size(), 3));
    const Board::Ticket& ticket = board_.tickets[board_.tickets.size() - 1 - age];
    owner = ticket.owner;
    request.ticket = ticket.id;
    if (world_.Percent(20))
      request.verb = world_.Percent(50) ? TicketRequest::Verb::kRenew : TicketRequest::Verb::kDrop;
  }
  if (request.verb == TicketRequest::Verb::kGet && world_.Percent(20))
    request.select = {{"t", 1, 4000}};
  protocol::Session* session = process_.Usable(owner);
  if (session == nullptr) return;
  const std::uint64_t call = node().ticket_calls.Start(*session, request);
  world_.Trace("{} makes call {} to {}: verb {}, ticket {}, key '{}'", process_.id(), call, owner,
               static_cast<int>(request.verb), request.ticket, request.key);
  calls_[call] = {owner, std::move(request)};
}

void Worker::EndCall() {
  if (calls_.empty()) return;
  const auto call = std::next(calls_.begin(), static_cast<int>(world_.Below(calls_.size())));
  if (!TakeAnswer(call->first)) {
    if (world_.Percent(70)) return;
    world_.Trace("{} abandons call {}", process_.id(), call->first);
    world_.Count("call abandoned");
    node().ticket_calls.Abandon(call->first);
  }
  calls_.erase(call);
}

bool Worker::TakeAnswer(std::uint64_t call) {
  const auto answer = node().ticket_calls.TakeAnswer(call);
  if (!answer) return false;
  world_.Trace("{} has the answer to call {} {}", process_.id(), call,
               answer->gap ? answer->gap->what() : "");
  if (answer->gap) return true;
  const PendingCall& pending = calls_.at(call);
  const bool has_tensors = answer->header != nullptr;
  world_.Require(has_tensors == (pending.request.verb == TicketRequest::Verb::kGet),
                 "promise 1: call {} of {} has the wrong kind of answer", call, process_.id());
  if (has_tensors) {
    CheckAnswer(pending, *answer->header);
    Hold(*answer);
  }
  return true;
}

void Worker::CheckAnswer(const PendingCall& call, const protocol::MessageHeader& header) {
  world_.Count(call.request.select.empty() ? "ticket read" : "part of a ticket read");
  const auto ticket =
      std::find_if(board_.tickets.begin(), board_.tickets.end(),
                   [&](const Board::Ticket& one) { return one.tag == TagOf(header); });
  const bool asked_for = ticket != board_.tickets.end() && ticket->owner == call.owner &&
                         (call.request.ticket == 0 ? header.key == call.request.key
                                                   : ticket->id == call.request.ticket);
  world_.Require(asked_for, "promise 1: {} got payload {} in answer to a get of another",
                 process_.id(), header.meta);
  if (!asked_for) return;
  ticket->readers.insert(process_.id());
  world_.Require(!ticket->single_reader || ticket->readers.size() == 1,
                 "two readers have payload {}, which was put for one", header.meta);
}

std::set<std::pair<PeerId, std::string>> Worker::WantedKeys() const {
  std::set<std::pair<PeerId, std::string>> wanted;
  for (const auto& [id, call] : calls_) {
    if (call.request.ticket == 0) wanted.emplace(call.owner, call.request.key);
  }
  return wanted;
}

}  // namespace tensorferry::simulation
