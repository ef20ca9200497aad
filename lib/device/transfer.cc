#include "device/transfer.h"

#include <algorithm>

#include "base/interrupt.h"
#include "device/backend.h"

namespace tensorferry::device {
namespace {

constexpr Duration kLeastCopyTime = std::chrono::milliseconds(250);
constexpr Duration kCheckInterval = std::chrono::milliseconds(50);

}  // namespace

void WaitLimit::Until(std::uint64_t bytes, const std::function<bool(base::Time)>& ready) const {
  base::Time now = base::Clock::now();
  const Duration at_one_gigabyte_a_second(bytes);
  const base::Time end = std::max(deadline, now + kLeastCopyTime + at_one_gigabyte_a_second);
  while (!ready(std::min(end, now + kCheckInterval))) {
    now = base::Clock::now();
    if (now >= end || base::Interrupt::Raised()) {
      throw Timeout(
          "the GPU has not reached the copy in time. It follows all the work that was "
          "queued before it on the tensor's stream");
    }
    if (on_wait) on_wait();
  }
}

void Transfer::Launch(std::byte* block, const std::shared_ptr<Completion>& completion,
                      const WaitLimit& waiting) {
  try {
    Start(block, completion, waiting);
  } catch (...) {
    completion->EndPart();
    throw;
  }
  completion->EndPart();
}

std::unique_ptr<Transfer> Transfer::Plan(Direction direction, std::vector<Move> moves,
                                         StreamOrder later) {
  return PlanCudaTransfer(direction, std::move(moves), later);
}

}  // namespace tensorferry::device
