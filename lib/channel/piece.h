#pragma once

#include <bit>
#include <cstdint>

#include "tensorferry/config.h"

namespace tensorferry::channel {

// Part of an offer. On the channel `tcp`, the receiver writes one to ask for it. The sender writes
// it back, and then the bytes. If it no longer holds the offer, it writes a `size` of 0 and nothing
// more.
struct Piece {
  static constexpr std::uint64_t kMaxBytes = kMiB;

  bool operator==(const Piece&) const = default;

  std::uint64_t offer = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};
static_assert(sizeof(Piece) == 24 && std::endian::native == std::endian::little);

}  // namespace tensorferry::channel
