#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "protocol/messages.h"

namespace tensorferry::protocol {

// One peer's messages that cannot be delivered yet. Each leaves once it is complete and every
// earlier one of its request has left. A gap of unknown requests belongs to all of them, and the
// reply to a get to none.
class ArrivalQueue {
 public:
  bool empty() const { return by_seq_.empty(); }

  // Its seq must be the highest so far. The result stays valid until it is popped.
  InboundMessage& Add(InboundMessage&& message);
  // It has its whole payload, or has become a gap.
  void MarkComplete(std::uint64_t seq);
  // The oldest that may leave.
  std::optional<InboundMessage> Pop();

  // The seqs between these two, both left out.
  std::vector<std::uint64_t> Between(std::uint64_t after, std::uint64_t before) const;
  std::optional<std::uint64_t> FirstAfter(std::uint64_t seq) const;

 private:
  using Requests = std::map<std::string, std::list<std::uint64_t>>;
  struct Waiting {
    InboundMessage message;
    std::optional<Requests::iterator> request;
    bool is_complete = false;
  };

  bool MayLeave(const Waiting& waiting) const;

  std::map<std::uint64_t, Waiting> by_seq_;
  Requests by_request_;
  std::set<std::uint64_t> barriers_;    // The gaps of unknown requests.
  std::set<std::uint64_t> candidates_;  // Every message that may leave is among these.
};

}  // namespace tensorferry::protocol
