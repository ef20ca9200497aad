#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "io/run_dir.h"
#include "memory/arena/segment.h"
#include "memory/arena/segment_directory.h"
#include "memory/limits/allowance.h"
#include "memory/limits/claim_table.h"
#include "memory/limits/memory_limits.h"
#include "tensorferry/config.h"

namespace tensorferry::memory {

// Makes the segments of one arena, within every limit that applies to it. Make and Shrunk are slow,
// and run on the arena's own thread. Any thread may call the accessors.
class SegmentFactory {
 public:
  struct Growth {
    std::uint64_t need = 0;
    std::uint64_t mapped = 0;  // What the arena has already.
    bool ahead = false;        // Nobody waits for it, so it must not take scarce room.
  };

  struct Result {
    std::shared_ptr<Segment> segment;
    Allowance allowance;  // If there is no segment, the limit that prevented it.
  };

  // For Tier::kArena this makes the sizing check. Throws ConfigError. `on_pinned` must outlive it.
  SegmentFactory(Tier tier, const Config& config, const MemoryLimits& limits,
                 const io::RunDir& run_dir, std::string stem, const OnPinned& on_pinned);

  // The most that the arena can ever map.
  const Allowance& ceiling() const { return ceiling_; }

  // The arena's cap. For `auto`, that is its share when it was last computed.
  std::uint64_t cap() const { return cap_; }

  // Larger requests get a segment of their own.
  std::uint64_t largest_segment() const { return largest_segment_; }

  // A segment that is ready for use, unless `abandon` became true.
  Result Make(const Growth& growth, const std::atomic<bool>& abandon);

  // Tells the node that the arena has shrunk.
  void Shrunk(std::uint64_t mapped);

 private:
  Allowance SharedAllowance(std::uint64_t mapped);
  Allowance MemoryAllowance() const;
  Result Create(std::uint64_t size, const std::atomic<bool>& abandon) const;

  Tier tier_;
  const MemoryLimits& limits_;
  SegmentDirectory directory_;
  ClaimTable claims_;
  bool is_auto_;
  bool takes_memory_;
  std::uint64_t pin_max_;
  const OnPinned& on_pinned_;
  std::uint64_t largest_segment_;
  Allowance ceiling_;
  std::atomic<std::uint64_t> cap_{0};
};

}  // namespace tensorferry::memory
