#include "transport/zmq/retained_chunk.h"

#include <cstdint>

namespace tensorferry::transport {
namespace {

// Smaller blocks do not make glibc trim.
constexpr std::uint64_t kLeastRetainedBytes = 64 * kKiB;

// Chunks further apart than this are taken to be in different heaps.
constexpr std::uintptr_t kSameHeapBytes = 32 * kMiB;

constexpr Duration kRetainedFor = std::chrono::seconds(2);

}  // namespace

bool RetainedChunk::Offer(const protocol::Region& chunk, base::Time now) {
  if (chunk.size < kLeastRetainedBytes) return false;
  const auto kept = reinterpret_cast<std::uintptr_t>(chunk_.data);
  const auto offered = reinterpret_cast<std::uintptr_t>(chunk.data);
  // The first chunks are mappings of their own, outside any heap, and keeping one is of no use.
  if (offered > kept || kept - offered > kSameHeapBytes) chunk_ = chunk;
  last_offer_ = now;
  return kept == 0;
}

base::Time RetainedChunk::Tick(base::Time now) {
  if (chunk_.keep && now < last_offer_ + kRetainedFor) return last_offer_ + kRetainedFor;
  chunk_ = {};
  return base::kNever;
}

}  // namespace tensorferry::transport
