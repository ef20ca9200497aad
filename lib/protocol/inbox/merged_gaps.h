#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_set>

#include "protocol/inbox/filter.h"

namespace tensorferry::protocol {

// The gaps that an inbox has no room to keep one by one. Each sender's become one count, and a hash
// of each request and key is kept, so that a receive that names one still raises.
class MergedGaps {
 public:
  // Those of further senders share one count.
  static constexpr std::size_t kMaxSenders = 1024;
  // At least this many of the latest hashes are kept, and at most twice as many. A gap takes one
  // for its request, and two more if it has a key.
  static constexpr std::size_t kHashesKept = 1 << 19;

  void Add(const InboundMessage& gap);
  // A filter on a request or a key takes only that hash. Any other takes a sender's whole count.
  std::optional<InboundMessage> Take(const Filter& filter);

  bool empty() const { return senders_.empty(); }

 private:
  struct Sender {
    std::shared_ptr<const Peer> peer;
    std::uint64_t salt = 0;  // Sets its hashes apart from those of other and earlier counts.
    std::uint64_t count = 0;
  };

  static std::uint64_t Hash(const Sender& sender, const Filter& filter);

  std::map<std::string, Sender> senders_;  // By name. The shared count has the empty name.
  std::unordered_set<std::uint64_t> newer_;
  std::unordered_set<std::uint64_t> older_;
  std::uint64_t last_salt_ = 0;
};

}  // namespace tensorferry::protocol
