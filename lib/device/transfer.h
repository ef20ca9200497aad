#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "device/completion.h"
#include "device/geometry.h"

namespace tensorferry::device {

enum class Direction : std::uint8_t { kToHost, kToDevice };

// Whether work that is queued later on a tensor's stream waits for the copy.
enum class StreamOrder : std::uint8_t { kRunsFreely, kFollows };

// One tensor on a GPU, and where it lies, dense, in a block of host memory.
struct Move {
  std::string name;
  Device device;
  const void* data = nullptr;
  Geometry geometry;
  std::ptrdiff_t offset = 0;
  PackedRange range = geometry.whole();  // The part to copy.
};

// How long a transfer waits for a GPU.
struct WaitLimit {
  // Calls `ready`, which may wait until the time that it is given, until it returns true. Throws
  // Timeout at the deadline, but always allows enough time to copy `bytes`, because the deadline is
  // meant for the caller's stream and not for the copy.
  void Until(std::uint64_t bytes, const std::function<bool(base::Time)>& ready) const;

  base::Time deadline = base::kNever;
  // Called about every 50 ms with no lock held. It may throw, to end the wait.
  std::function<void()> on_wait;
};

// The copies between one block of host memory and any number of tensors on GPUs. A DeviceSegment
// that those GPUs can reach may take the place of the host.
class Transfer {
 public:
  // Checks the tensors' addresses, and marks the present end of their streams: the copies follow
  // that work. Throws InvalidArgument, DeviceError, or ConfigError without a driver or the device.
  static std::unique_ptr<Transfer> Plan(Direction direction, std::vector<Move> moves,
                                        StreamOrder later);

  virtual ~Transfer() = default;

  // Has a copy to the host go in pieces, and tell Completion::Reach of each, unless the tensors are
  // on several streams. The moves must be in the order of their offsets.
  void ReportProgress() { reports_progress_ = true; }

  // Queues the copies, which end the new `completion` when they finish. Call it once. It waits only
  // where it runs out of bounce buffers or side streams. If it throws, some of the copies may be
  // running.
  void Launch(std::byte* block, const std::shared_ptr<Completion>& completion,
              const WaitLimit& waiting);

 protected:
  bool reports_progress_ = false;

 private:
  virtual void Start(std::byte* block, const std::shared_ptr<Completion>& completion,
                     const WaitLimit& waiting) = 0;
};

// Waits until the work before a mark of MarkStream has ended. Throws what ends a WaitLimit.
void AwaitMark(const Device& marked, const WaitLimit& waiting);

// The figures of the whole process.
struct Traffic {
  std::atomic<std::uint64_t> direct_bytes{0};
  std::atomic<std::uint64_t> bounced_bytes{0};
  std::atomic<std::uint64_t> bounce_buffer_bytes{0};
};

inline Traffic& ProcessTraffic() { return base::PerProcess<Traffic>(); }

}  // namespace tensorferry::device
