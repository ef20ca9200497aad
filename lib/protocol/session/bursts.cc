#include "protocol/session/bursts.h"

#include <utility>

#include "protocol/batch.h"
#include "protocol/session/outbox.h"

namespace tensorferry::protocol {
namespace {

// A frame costs about this much in thread switches, so slower messages gain nothing by sharing one.
constexpr Duration kLongestGapInBurst = std::chrono::microseconds(30);
constexpr int kSentAtOnce = 3;

// While a burst goes on, its own thread sends a frame of this age. A timer sends the last one.
constexpr Duration kOldFrame = std::chrono::microseconds(100);
constexpr Duration kLongestHold = std::chrono::microseconds(150);

}  // namespace

bool Bursts::Hold(Outbox& outbox, Burst& burst, std::size_t bytes, base::Time now) {
  const bool follows_closely = now - std::exchange(burst.last_message, now) <= kLongestGapInBurst;
  if (std::exchange(burst.waits_before, waits_) != waits_ || !follows_closely) burst.length = 0;
  if (burst.length < kSentAtOnce) {
    ++burst.length;
    return false;
  }
  if (burst.held_messages == 0) {
    holding_.push_back({&outbox, now + kLongestHold});
    burst.held_since = now;
  }
  burst.held_bytes += bytes;
  return ++burst.held_messages < Batch::kMaxMessages && burst.held_bytes < Batch::kFullAtBytes &&
         now - burst.held_since < kOldFrame;
}

void Bursts::Remove(const Outbox& outbox, Burst& burst) {
  std::erase_if(holding_, [&](const Holder& holder) { return holder.outbox == &outbox; });
  burst.held_messages = burst.held_bytes = 0;
}

void Bursts::FlushDue(base::Time now) {
  while (!holding_.empty() && holding_.front().due <= now) holding_.front().outbox->Flush();
}

}  // namespace tensorferry::protocol
