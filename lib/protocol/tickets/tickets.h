#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "protocol/expiring_map.h"
#include "protocol/host.h"
#include "protocol/messages.h"

namespace tensorferry::protocol {

// What this endpoint has put, and the gets that wait for it.
class Tickets {
 public:
  struct Terms {
    bool keyed = false;                    // Readers may ask by the message's key.
    std::optional<std::uint32_t> readers;  // Unset: any number.
    Duration ttl{0};
    std::set<std::string> reader_names;  // If there are any, `readers` is unset.
    bool replaces = false;
  };

  struct Caller {
    PeerId peer = 0;
    std::uint64_t epoch = 0;
    TicketRequest request;
    std::string name;
  };

  // An answer that carries no tensors.
  struct Answer {
    Caller caller;
    std::optional<Error> failure;
  };

  // `owner` is this endpoint's name. Ended keys are remembered for `memory`.
  Tickets(std::string owner, Duration memory);

  // Returns the ticket's id. Throws InvalidArgument if its key is in use and it does not replace,
  // and Exhausted when the table is full.
  std::uint64_t Put(StagedMessage staged, const Terms& terms, Time now);
  // Throws Expired.
  void Renew(std::uint64_t id, std::optional<Duration> ttl, Time now);
  void Drop(std::uint64_t id, Time now);
  // Returns how many went.
  std::size_t DropRequest(const std::string& request_id, Time now);
  std::size_t Expire(Time now);

  void Handle(Caller caller, Time now);
  // A Grant has ended. `has_it`: the reader got the tensors, or may have.
  void EndGrant(std::uint64_t id, PeerId reader, bool has_it, Time now);
  // Fails the waiting gets of a peer that has been lost, which may not know that it was.
  void Forget(PeerId peer);

  // What the calls above have decided, for TicketReplies to send.
  std::vector<Grant> TakeGrants() { return std::exchange(grants_, {}); }
  std::vector<Answer> TakeAnswers() { return std::exchange(answers_, {}); }
  bool has_decisions() const { return !grants_.empty() || !answers_.empty(); }

  Time next_expiry() const;
  std::size_t size() const { return tickets_.size(); }
  std::uint64_t descriptor_bytes() const { return descriptor_bytes_; }

 private:
  struct Ticket {
    StagedMessage staged;
    Terms terms;
    Time expires;
    std::set<PeerId> readers;               // That have it. Kept only when their number is limited.
    std::map<PeerId, std::string> sending;  // That a reply is on its way to, with their names.
    std::set<std::string> served_names;
  };

  bool TryGet(const Caller& caller);
  void RetryWaiting();
  void End(std::uint64_t id, Time now);
  Expired HasEnded(std::string_view what) const;

  std::string owner_;
  std::uint64_t last_id_ = 0;
  std::uint64_t descriptor_bytes_ = 0;
  std::unordered_map<std::uint64_t, Ticket> tickets_;
  std::unordered_map<std::string, std::uint64_t> by_key_;
  std::set<std::pair<std::string, std::uint64_t>> by_request_;
  std::set<std::pair<Time, std::uint64_t>> by_expiry_;
  ExpiringMap<bool> ended_keys_;
  std::list<Caller> waiting_;
  std::vector<Grant> grants_;
  std::vector<Answer> answers_;
};

}  // namespace tensorferry::protocol
