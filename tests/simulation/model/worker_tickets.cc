// A Worker's tickets, and its calls to those of others.

#include <algorithm>
#include <iterator>
#include <utility>

#include "simulation/model/worker.h"

namespace tensorferry::simulation {

using protocol::Ask;

void Worker::Put(const std::optional<std::string>& key) {
  const std::string& request_id = world_.Pick(kRequests);
  if (node().Cancellation(request_id)) return;
  const auto contents = NewContents(request_id);
  contents->key = key.value_or("");
  protocol::Tickets::Terms terms{.keyed = key.has_value(), .ttl = world_.UpTo(2 * kPeerTimeout)};
  if (world_.Percent(80)) terms.readers = 1 + world_.Below(2);
  try {
    const std::uint64_t id =
        node().tickets().Put({contents, Stage(*contents)}, terms, node().now());
    world_.Trace("{} puts payload {} as ticket {} with key '{}'", process_.id(), contents->meta, id,
                 contents->key);
    board_.tickets.push_back({process_.id(), id, TagOf(*contents), terms.readers == 1U});
  } catch (const InvalidArgument&) {
    world_.Count("key in use");
  }
}

void Worker::Call(PeerId owner) {
  Ask ask;
  if (board_.tickets.empty() || world_.Percent(30)) {
    ask.key = world_.Pick(kKeys);
  } else {
    // The newest tickets are the likeliest to be alive.
    const auto age = world_.Below(std::min<std::size_t>(board_.tickets.size(), 3));
    const Board::Ticket& ticket = board_.tickets[board_.tickets.size() - 1 - age];
    owner = ticket.owner;
    ask.ticket = ticket.id;
    if (world_.Percent(20)) ask.verb = world_.Percent(50) ? Ask::Verb::kRenew : Ask::Verb::kDrop;
  }
  if (ask.verb == Ask::Verb::kGet && world_.Percent(20)) ask.select = {{"t", 1, 4000}};
  protocol::Session* session = process_.Usable(owner);
  if (session == nullptr) return;
  const std::uint64_t call = node().Call(*session, ask);
  world_.Trace("{} makes call {} to {}: verb {}, ticket {}, key '{}'", process_.id(), call, owner,
               static_cast<int>(ask.verb), ask.ticket, ask.key);
  calls_[call] = {owner, std::move(ask)};
}

void Worker::EndCall() {
  if (calls_.empty()) return;
  const auto call = std::next(calls_.begin(), static_cast<int>(world_.Below(calls_.size())));
  if (!TakeAnswer(call->first)) {
    if (world_.Percent(70)) return;
    world_.Trace("{} abandons call {}", process_.id(), call->first);
    world_.Count("call abandoned");
    node().Abandon(call->first);
  }
  calls_.erase(call);
}

bool Worker::TakeAnswer(std::uint64_t call) {
  const auto answer = node().TakeAnswer(call);
  if (!answer) return false;
  world_.Trace("{} has the answer to call {} {}", process_.id(), call,
               answer->gap ? answer->gap->what() : "");
  if (answer->gap) return true;
  const PendingCall& pending = calls_.at(call);
  const bool has_tensors = answer->parcel.contents != nullptr;
  world_.Require(has_tensors == (pending.ask.verb == Ask::Verb::kGet),
                 "promise 1: call {} of {} has the wrong kind of answer", call, process_.id());
  if (has_tensors) {
    CheckAnswer(pending, *answer->parcel.contents);
    Hold(*answer);
  }
  return true;
}

void Worker::CheckAnswer(const PendingCall& call, const protocol::MessageHeader& contents) {
  world_.Count(call.ask.select.empty() ? "ticket read" : "part of a ticket read");
  const auto ticket =
      std::find_if(board_.tickets.begin(), board_.tickets.end(),
                   [&](const Board::Ticket& one) { return one.tag == TagOf(contents); });
  const bool asked_for =
      ticket != board_.tickets.end() && ticket->owner == call.owner &&
      (call.ask.ticket == 0 ? contents.key == call.ask.key : ticket->id == call.ask.ticket);
  world_.Require(asked_for, "promise 1: {} got payload {} in answer to a get of another",
                 process_.id(), contents.meta);
  if (!asked_for) return;
  ticket->readers.insert(process_.id());
  world_.Require(!ticket->single_reader || ticket->readers.size() == 1,
                 "two readers have payload {}, which was put for one", contents.meta);
}

std::set<std::pair<PeerId, std::string>> Worker::WantedKeys() const {
  std::set<std::pair<PeerId, std::string>> wanted;
  for (const auto& [id, call] : calls_) {
    if (call.ask.ticket == 0) wanted.emplace(call.owner, call.ask.key);
  }
  return wanted;
}

}  // namespace tensorferry::simulation
