#include "protocol/tickets/tickets.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"

namespace tensorferry::protocol {
namespace {

constexpr std::size_t kMaxTickets = 262144;
constexpr std::size_t kMaxEndedKeys = 65536;
constexpr std::size_t kMaxWaitingGets = 4096;

void RequireTargetsFit(const Grant& grant, const TicketRequest& request) {
  const Layout& layout = grant.header->layout;
  std::map<std::size_t, std::span<const std::int64_t>> cut_shapes;
  for (const TensorCut& cut : grant.cuts) cut_shapes[cut.index] = cut.shape;
  for (const auto& [name, wanted] : request.targets) {
    const auto index = layout.Find(name);
    if (!index)
      throw InvalidArgument(
          fmt::format("tensor {} has a target, but is not among those fetched", base::Quote(name)));
    const auto shape = cut_shapes.try_emplace(*index, layout[*index].shape).first->second;
    if (const std::string form = FormOf(layout[*index].dtype, shape); form != wanted)
      throw InvalidArgument(fmt::format("tensor {} is {}, and its target is {}", base::Quote(name),
                                        form, base::Printable(wanted)));
  }
}

}  // namespace

Tickets::Tickets(std::string owner, Duration memory)
    : owner_(std::move(owner)), ended_keys_(kMaxEndedKeys, memory) {}

std::uint64_t Tickets::Put(StagedMessage staged, const Terms& terms, Time now) {
  const MessageHeader& header = *staged.header;
  if (const auto old = terms.replaces ? by_key_.find(header.key) : by_key_.end();
      old != by_key_.end())
    End(old->second, now);
  if (tickets_.size() >= kMaxTickets) {
    throw Exhausted(
        fmt::format("{} holds {} tickets, which is the limit", base::Quote(owner_), kMaxTickets));
  }
  if (terms.keyed && !by_key_.emplace(header.key, last_id_ + 1).second) {
    throw InvalidArgument(
        fmt::format("{} already holds a ticket with the key {}. To replace it, say so",
                    base::Quote(owner_), base::Quote(header.key)));
  }
  const std::uint64_t id = ++last_id_;
  const Time expires = base::After(now, terms.ttl);
  if (terms.keyed) ended_keys_.Erase(header.key);
  by_request_.emplace(header.request_id, id);
  by_expiry_.emplace(expires, id);
  descriptor_bytes_ += header.DescriptorBytes();
  tickets_.emplace(id, Ticket{std::move(staged), terms, expires});
  if (terms.keyed) RetryWaiting();
  return id;
}

Expired Tickets::HasEnded(std::string_view what) const {
  return Expired(
      fmt::format("{} of {} has ended: its readers have it, or it was dropped or "
                  "cancelled, or its TTL passed",
                  what, base::Quote(owner_)));
}

void Tickets::Renew(std::uint64_t id, std::optional<Duration> ttl, Time now) {
  const auto found = tickets_.find(id);
  if (found == tickets_.end()) throw HasEnded(fmt::format("ticket {}", id));
  Ticket& ticket = found->second;
  by_expiry_.erase({ticket.expires, id});
  ticket.terms.ttl = ttl.value_or(ticket.terms.ttl);
  ticket.expires = base::After(now, ticket.terms.ttl);
  by_expiry_.emplace(ticket.expires, id);
}

void Tickets::End(std::uint64_t id, Time now) {
  const auto ended = tickets_.extract(id);
  if (ended.empty()) return;
  const Ticket& ticket = ended.mapped();
  const MessageHeader& header = *ticket.staged.header;
  by_expiry_.erase({ticket.expires, id});
  by_request_.erase({header.request_id, id});
  descriptor_bytes_ -= header.DescriptorBytes();
  if (ticket.terms.keyed) {
    by_key_.erase(header.key);
    ended_keys_.Touch(header.key, now);
  }
}

void Tickets::Drop(std::uint64_t id, Time now) {
  End(id, now);
  RetryWaiting();
}

std::size_t Tickets::DropRequest(const std::string& request_id, Time now) {
  std::size_t count = 0;
  for (auto it = by_request_.lower_bound({request_id, 0});
       it != by_request_.end() && it->first == request_id; ++count) {
    End(it++->second, now);
  }
  if (count != 0) RetryWaiting();
  return count;
}

std::size_t Tickets::Expire(Time now) {
  ended_keys_.Expire(now);
  std::size_t count = 0;
  for (; !by_expiry_.empty() && by_expiry_.begin()->first <= now; ++count) {
    End(by_expiry_.begin()->second, now);
  }
  if (count != 0) RetryWaiting();
  return count;
}

Time Tickets::next_expiry() const {
  return std::min(ended_keys_.next_expiry(),
                  by_expiry_.empty() ? base::kNever : by_expiry_.begin()->first);
}

void Tickets::Handle(Caller caller, Time now) {
  const TicketRequest& request = caller.request;
  try {
    switch (request.verb) {
      case TicketRequest::Verb::kGet:
        if (TryGet(caller)) return;
        if (waiting_.size() >= kMaxWaitingGets) {
          throw Exhausted(fmt::format("{} gets are waiting at {}, which is the limit",
                                      kMaxWaitingGets, base::Quote(owner_)));
        }
        waiting_.push_back(std::move(caller));
        return;
      case TicketRequest::Verb::kForget:
        waiting_.remove_if([&](const Caller& waiting) {
          return waiting.peer == caller.peer && waiting.request.call == request.call;
        });
        return;
      case TicketRequest::Verb::kRenew:
        Renew(request.ticket, request.ttl, now);
        break;
      case TicketRequest::Verb::kDrop:
        Drop(request.ticket, now);
        break;
    }
    answers_.push_back({caller, std::nullopt});
  } catch (const Error& error) {
    answers_.push_back({caller, error});
  }
}

// False if the get has to wait: for its key to be put, or for replies in flight to show whether
// there is a place left among the readers.
bool Tickets::TryGet(const Caller& caller) try {
  const TicketRequest& request = caller.request;
  std::uint64_t id = request.ticket;
  if (id == 0) {
    if (ended_keys_.Find(request.key) != nullptr)
      throw HasEnded("the key " + base::Quote(request.key));
    const auto keyed = by_key_.find(request.key);
    if (keyed == by_key_.end() && request.at_once) answers_.push_back({caller, std::nullopt});
    if (keyed == by_key_.end()) return request.at_once;
    id = keyed->second;
  }
  const auto found = tickets_.find(id);
  if (found == tickets_.end()) throw HasEnded(fmt::format("ticket {}", id));
  Ticket& ticket = found->second;
  const std::set<std::string>& names = ticket.terms.reader_names;
  if (!names.empty() && !names.contains(caller.name)) {
    throw InvalidArgument(fmt::format("{} is not among the readers that {} has named for ticket {}",
                                      base::Quote(caller.name), base::Quote(owner_), id));
  }
  const auto& limit = ticket.terms.readers;
  const bool is_counted = limit || !names.empty();
  const bool takes_a_place = is_counted && !ticket.readers.contains(caller.peer);
  if (is_counted && ticket.sending.contains(caller.peer)) return false;
  if (limit && takes_a_place && ticket.readers.size() + ticket.sending.size() >= *limit)
    return false;

  Grant grant{.reader = caller.peer,
              .epoch = caller.epoch,
              .call = request.call,
              .ticket = id,
              .header = ticket.staged.header,
              .payload = ticket.staged.payload,
              .partial = !request.select.empty(),
              .exclusive = limit == 1U,
              .counted = is_counted,
              .replaceable = ticket.terms.replaces};
  if (grant.partial) {
    const MessageHeader& whole = *ticket.staged.header;
    grant.header = std::make_shared<MessageHeader>(MessageHeader{
        whole.request_id, whole.key, whole.meta, whole.layout.Select(request.select)});
    grant.cuts = CutsOf(grant.header->layout, request.select);
  }
  if (!request.targets.empty()) RequireTargetsFit(grant, request);
  if (takes_a_place) ticket.sending.emplace(caller.peer, caller.name);
  grants_.push_back(std::move(grant));
  return true;
} catch (const Error& error) {
  answers_.push_back({caller, error});
  return true;
}

void Tickets::RetryWaiting() {
  waiting_.remove_if([&](const Caller& caller) { return TryGet(caller); });
}

void Tickets::EndGrant(std::uint64_t id, PeerId reader, bool has_it, Time now) {
  const auto found = tickets_.find(id);
  if (found == tickets_.end()) return;
  Ticket& ticket = found->second;
  const auto sent = ticket.sending.extract(reader);
  if (sent.empty()) return;
  const std::set<std::string>& names = ticket.terms.reader_names;
  if (has_it && names.empty()) ticket.readers.insert(reader);
  if (has_it && !names.empty()) ticket.served_names.insert(sent.mapped());
  if (names.empty() ? ticket.readers.size() == ticket.terms.readers
                    : ticket.served_names.size() == names.size())
    End(id, now);
  RetryWaiting();
}

void Tickets::Forget(PeerId peer) {
  waiting_.remove_if([&](const Caller& caller) {
    if (caller.peer != peer) return false;
    answers_.push_back(
        {caller, PeerLost(fmt::format("the ticket's owner {} lost touch with this endpoint while "
                                      "the get was waiting (peer_timeout)",
                                      base::Quote(owner_)))});
    return true;
  });
}

}  // namespace tensorferry::protocol
