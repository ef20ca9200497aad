#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/fork.h"
#include "io/run_dir.h"
#include "memory/arena/segment.h"
#include "tensorferry/config.h"

namespace tensorferry::memory {

inline constexpr std::uint64_t kSlotAlignment = 256;

// Reserved memory, which is freed with the last reference. That reference may be dropped on any
// thread, under any of the caller's locks, and after the Staging has gone; dropping it calls
// nothing back.
struct Slot {
  std::byte* data = nullptr;  // Aligned to kSlotAlignment.
  std::uint64_t size = 0;     // As asked for.
  Tier tier = Tier::kHeap;
  std::shared_ptr<Segment> segment;  // Null on the heap.
  std::uint64_t offset = 0;          // Within the segment.
  // The Buffer through which its owner can read it, if there is one.
  std::weak_ptr<const void> buffer;

  // What it is for. The owner of the Staging guards this, and Survey, with a lock of its own.
  struct Use {
    std::string_view kind = "buffer";
    std::string request_id;
    std::uint64_t peer = 0;
  };
  mutable Use use;
  // It is sent to several receivers one by one, so none may write to it. Set it before the first.
  bool has_many_readers = false;
};

// A map of the segments and a list of the oldest slots, for diagnostics.
struct Survey {
  struct SegmentMap {
    Tier tier = Tier::kArena;
    std::uint64_t size = 0;
    std::array<std::uint64_t, 64> used{};  // Bytes in use in each 64th of the segment.
  };
  struct OldSlot {
    const void* identity = nullptr;  // The Slot's address.
    Duration age{0};
    std::uint64_t size = 0;
    Tier tier = Tier::kHeap;
    Slot::Use use;
  };

  std::map<std::uint64_t, SegmentMap> segments;
  std::vector<OldSlot> oldest;
};

struct Tiers {
  bool arena = true;
  bool spill = true;
  bool heap = true;
};

struct Request {
  std::uint64_t bytes = 0;  // More than 0.
  Tiers tiers;
  base::Time deadline = base::kNever;
  // While waiting, called about every 50 ms with no lock held. It may throw, to end the wait.
  std::function<void()> on_wait;
};

struct Stats {
  std::uint64_t arena_limit_bytes = 0;
  std::uint64_t arena_mapped_bytes = 0;
  std::uint64_t arena_used_bytes = 0;
  std::uint64_t arena_largest_free_block_bytes = 0;
  double arena_fragmentation_ratio = 0;
  std::uint64_t arena_segments = 0;
  std::uint64_t live_slots = 0;  // Of every tier.
  Duration oldest_slot_age{0};

  std::map<std::string, std::uint64_t> spills_by_reason;  // Every reason, from 0.
  std::uint64_t spilled_bytes_total = 0;
  std::uint64_t spill_bytes = 0;  // In live slots of the spill arena.
  std::uint64_t heap_bytes = 0;
  Duration waited{0};  // Time that Reserve has waited for releases.

  // For the whole process.
  std::map<std::string, std::uint64_t> pinned_bytes_by_owner;  // "own", "peer" and "user".
  std::uint64_t pinned_limit_bytes = 0;
  std::uint64_t mlocked_bytes = 0;
  std::uint64_t cuda_registered_bytes = 0;
  std::map<std::string, std::uint64_t> pin_failures_by_reason;  // Every reason, from 0.
};

class TieredAllocator;

// One endpoint's memory: its three tiers (arena, spill arena and heap), and the threads that grow,
// pin and retire segments. Thread-safe.
class Staging {
 public:
  // Called, with no lock held, when one of our segments will never be used again.
  using OnRetire = std::function<void(std::uint64_t segment_id)>;

  // Makes the sizing check, and throws ConfigError if it fails. `name` is for the log. The claim is
  // recorded under `stem`, whose lease the caller holds; it and `run_dir` must last until Close.
  Staging(const Config& config, const std::string& name, const io::RunDir& run_dir,
          const std::string& stem, const OnRetire& on_retire);
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  // Reserves a slot on the best tier that has room. Waits for growth and, when every tier is full,
  // for releases. Throws Exhausted with the figures when full at the deadline, or at once if the
  // request can never fit; Timeout if only growth was missing; Closed after Close.
  std::shared_ptr<Slot> Reserve(const Request& request);

  bool HasSpillArena() const;

  // Has each segment of the arena that fits pin.max registered once more. Call it before any is
  // made.
  void SetOnPinned(OnPinned on_pinned);

  // Starts preparing the first segment, if there is none. Returns at once.
  void Warm();

  // Faults in and pins a peer's segment in the background, if it still lives by then.
  void PinPeerSegment(const std::shared_ptr<Segment>& segment);

  Stats stats() const;
  // Lists at most `slots` of the oldest slots.
  Survey TakeSurvey(std::size_t slots) const;

  // Stops the threads, wakes Reserve, and frees every segment that no slot holds; the others go
  // with their last slot. Peers may still be reading, so only pages that none holds are freed.
  // OnRetire is not called once this has returned.
  void Close();

 private:
  TieredAllocator& allocator() const;

  std::uint64_t pin_max_;
  std::shared_ptr<TieredAllocator> allocator_;  // Shared with the slots.
  base::ForkStamp fork_stamp_;
};

}  // namespace tensorferry::memory
