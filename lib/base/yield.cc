#include "base/yield.h"

#include <atomic>
#include <thread>

namespace tensorferry::base {
namespace {

// Longer than the time between two tokens of any model.
constexpr Duration kSmallMessagesLast = std::chrono::seconds(1);

std::atomic<Time> small_messages_until;

}  // namespace

void NoteSmallMessage(Time now) {
  small_messages_until.store(now + kSmallMessagesLast, std::memory_order_relaxed);
}

bool HasSmallMessages() {
  return Clock::now() < small_messages_until.load(std::memory_order_relaxed);
}

void YieldToSmallMessages() {
  if (HasSmallMessages()) std::this_thread::yield();
}

}  // namespace tensorferry::base
