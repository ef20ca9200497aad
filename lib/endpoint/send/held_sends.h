#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "protocol/messages.h"

namespace tensorferry::internal {

// The non-blocking sends to one destination that have no descriptor yet, by their positions in the
// order of the calls.
class HeldSends {
 public:
  struct Send {
    std::shared_ptr<const protocol::MessageHeader> header;
    bool leaves_gap = true;
  };

  // What comes before some position.
  struct Ahead {
    bool any = false;
    bool of_request = false;
    bool lacks_credit = false;
    bool needs_slot = false;
    // When the oldest that needs a slot and has none came to be the oldest.
    base::Time lacks_room_since = base::kNever;
  };

  const std::map<std::uint64_t, Send>& all() const { return all_; }

  // False if it has that position already.
  bool Add(std::uint64_t position, Send send, base::Time now);
  void OnCredit(std::uint64_t position) { without_credit_.erase(position); }
  void OnRoom(std::uint64_t position, base::Time now);
  void Remove(std::uint64_t position, base::Time now);

  void AddTo(Ahead& ahead, std::uint64_t position, const std::string& request_id) const;

 private:
  std::map<std::uint64_t, Send> all_;
  std::map<std::string, std::set<std::uint64_t>> by_request_;
  std::set<std::uint64_t> without_credit_;
  std::set<std::uint64_t> needing_slot_;
  std::set<std::uint64_t> without_room_;
  base::Time lacks_room_since_;
};

}  // namespace tensorferry::internal
