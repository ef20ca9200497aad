#include "protocol/session/bursts.h"

#include <algorithm>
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

// A sender may wait for each message's effect by means that we cannot see. Then a hold only delays
// it, so each such hold makes a burst have to be much longer to count.
constexpr int kDoublingsForVainHold = 4;
constexpr int kMostVainHolds = 4;
constexpr Duration kVainHoldsCount = std::chrono::seconds(1);

}  // namespace

bool Bursts::Hold(Outbox& outbox, Burst& burst, std::size_t bytes, base::Time now) {
  const bool follows_closely = now - std::exchange(burst.last_message, now) <= kLongestGapInBurst;
  if (std::exchange(burst.waits_before, waits_) != waits_ || !follows_closely) burst.length = 0;
  if (burst.vain_holds != 0 && now - burst.last_vain_hold > kVainHoldsCount) burst.vain_holds = 0;
  if (burst.length < kSentAtOnce << (kDoublingsForVainHold * burst.vain_holds)) {
    ++burst.length;
    return false;
  }
  if (burst.held_messages == 0) {
    holding_.push_back({&outbox, &burst, now + kLongestHold});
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
  while (!holding_.empty() && holding_.front().due <= now) {
    if (Burst& burst = *holding_.front().burst; burst.held_messages == 1) {
      burst.vain_holds = std::min(burst.vain_holds + 1, kMostVainHolds);
      burst.last_vain_hold = now;
    }
    holding_.front().outbox->Flush();
  }
}

void Bursts::FlushAll() {
  while (!holding_.empty()) holding_.front().outbox->Flush();
}

}  // namespace tensorferry::protocol
