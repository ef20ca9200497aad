#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "endpoint/event_loop.h"
#include "protocol/overtaking.h"

namespace tensorferry::internal {

class SendCall;
struct SendContext;

// The non-blocking sends that wait to be staged, and that name the same receiver first. Each range
// of sizes has a thread while it has work, which takes the oldest send that can go.
class SendQueue {
 public:
  // How often a send that has to wait looks after the timeouts and cancels of the others.
  static constexpr Duration kCheckInterval = std::chrono::milliseconds(50);

  // Waits while too many sends are queued. Throws if this one is not accepted.
  static void Add(SendContext& context, EventLoop::Lock& lock,
                  std::shared_ptr<SendCall> call) TF_LOCKED;

  // Fails the sends whose deadline has passed, or whose request is cancelled.
  void FailOverdue(SendContext& context, EventLoop::Lock& lock) TF_LOCKED;

 private:
  struct Range {
    std::set<std::uint64_t> firsts;  // Each is the oldest that is queued of its request.
    bool has_thread = false;
    std::optional<std::uint64_t> staging;
  };
  // What a range's thread found when it last looked.
  struct Choice {
    std::shared_ptr<SendCall> call;  // It has left the queue.
    std::optional<Error> failure;
    std::optional<base::Time> waits_until;  // For its receiver or for credit.
  };

  void Serve(SendContext& context, Range& range);
  Choice Take(SendContext& context, Range& range);
  Choice Await(SendContext& context, EventLoop::Lock& lock, const Range& range) TF_LOCKED;
  Choice Choose(SendContext& context, const Range& range) TF_LOCKED;
  bool IsStagingBefore(std::uint64_t position) const;
  void MakeFirst(SendContext& context, std::uint64_t position);
  std::shared_ptr<SendCall> Remove(SendContext& context, std::uint64_t position);

  std::string key_;
  std::map<std::uint64_t, std::shared_ptr<SendCall>> calls_;  // By position, as are the rest.
  std::map<std::string, std::set<std::uint64_t>> by_request_;
  std::set<std::pair<base::Time, std::uint64_t>> by_deadline_;
  std::array<Range, protocol::kSizeRanges> ranges_;
  std::uint64_t seen_cancels_ = 0;
};

}  // namespace tensorferry::internal
