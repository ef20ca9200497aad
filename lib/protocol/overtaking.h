#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

#include "protocol/limits.h"

namespace tensorferry::protocol {

// Work that blocks, such as staging or finding room, has a thread for each peer and each of these
// ranges of sizes. So a message waits only for those of about its own size, or of its own request.
inline constexpr std::size_t kSizeRanges = 3;

inline std::size_t SizeRangeOf(std::uint64_t bytes) {
  if (bytes <= kSmallMessageBytes) return 0;
  return bytes <= kMediumMessageBytes ? 1 : 2;
}

// Such as a token. One with no payload is not, since services exchange those all the time.
inline bool IsSmallPayload(std::uint64_t bytes) {
  return bytes != 0 && bytes <= kSmallMessageBytes;
}

// Where nothing can spill to a file, a peer's messages get the arena in order: a later one could
// take the room that an earlier one needs, and then lie unread. Once the earlier one has waited
// this long, later ones pass it on the heap.
inline constexpr Duration kWaitBeforePassing = std::chrono::milliseconds(200);

}  // namespace tensorferry::protocol
