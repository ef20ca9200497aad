#pragma once

#include <cstddef>
#include <cstdint>

#include "tensorferry/config.h"

namespace tensorferry::protocol {

// Two endpoints talk only if they have the same.
inline constexpr std::uint32_t kVersion = 2;

// Of one message. Both sides enforce them.
inline constexpr std::size_t kMaxTensors = 65536;
inline constexpr std::size_t kMaxRank = 32;
inline constexpr std::size_t kMaxNameBytes = kKiB;
inline constexpr std::uint64_t kMaxMetaBytes = 16 * kMiB;
inline constexpr std::uint64_t kMaxPayloadBytes = 64 * kGiB;

// Holds a descriptor that is at all of those limits.
inline constexpr std::uint64_t kMaxFrameBytes = 104 * kMiB;
inline constexpr std::size_t kMaxAddressBytes = 8 * kKiB;

// Of a hello.
inline constexpr std::size_t kMaxChannels = 32;
inline constexpr std::size_t kMaxAdvertisementBytes = 4 * kKiB;

// A table up to this size takes no credit, and can be a template.
inline constexpr std::uint64_t kUsualTableBytes = 4 * kKiB;

// From one sender, at one receiver.
inline constexpr std::uint64_t kMaxWaitingMessages = 65536;

// Up to each of these costs, a message has credit that no larger one can take.
inline constexpr std::uint64_t kSmallMessageBytes = 32 * kKiB;
inline constexpr std::uint64_t kMediumMessageBytes = 4 * kMiB;

inline constexpr std::uint64_t kTensorAlignment = 256;

// The most bytes that a frame carries as its second part.
inline constexpr std::uint64_t kChunkBytes = kMiB;

}  // namespace tensorferry::protocol
