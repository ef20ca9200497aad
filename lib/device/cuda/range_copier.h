#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "device/cuda/side_stream.h"
#include "device/nvtx_range.h"
#include "memory/pinning/pending_copy.h"
#include "memory/pinning/pinner.h"

namespace tensorferry::device {

// Queues copies of contiguous ranges on a side stream, as one part of a Completion. Registered
// memory is copied directly, split at each registration's edge. Other memory goes through bounce
// buffers. Small copies share a buffer. The "host" side may also lie in a DeviceSegment. It needs a
// Context::Scope throughout.
class RangeCopier {
 public:
  RangeCopier(std::shared_ptr<SideStream> side, Direction direction,
              std::shared_ptr<Completion> completion, const WaitLimit& waiting);
  // The part ends once all the queued copies have ended.
  ~RangeCopier();
  RangeCopier(const RangeCopier&) = delete;
  RangeCopier& operator=(const RangeCopier&) = delete;

  SideStream& side() const { return *side_; }
  Direction direction() const { return direction_; }
  // Has ranges copied in pieces, each reported to Completion::Reach as an offset from `block`.
  void ReportProgressFrom(const std::byte* block) { block_ = block; }

  // These throw DeviceError, and whatever ends a wait.
  void Queue(std::byte* host, CUdeviceptr device, std::uint64_t size);
  // For bytes of our own, which need not outlive the call.
  void Upload(const void* host, CUdeviceptr device, std::uint64_t size);

 private:
  // Bytes to copy out of the bounce buffer, once the GPU has written them there.
  struct Piece {
    const std::byte* from;
    std::byte* to;
    std::uint64_t size;
  };

  void FindSpan(std::byte* host);
  void Issue(Direction direction, std::byte* host, CUdeviceptr device, std::uint64_t size) const;
  // Returns how many of the bytes it took.
  std::uint64_t Bounce(Direction direction, std::byte* host, CUdeviceptr device,
                       std::uint64_t size);
  void ReleaseWhenCopied(bool is_last);

  std::shared_ptr<SideStream> side_;
  const Direction direction_;
  std::shared_ptr<Completion> completion_;
  const WaitLimit& waiting_;

  std::shared_ptr<memory::PendingCopy> pending_ = std::make_shared<memory::PendingCopy>();
  std::shared_ptr<NvtxRange> shown_;
  const std::byte* block_ = nullptr;
  std::uint64_t queued_to_ = 0;  // From `block_`.
  std::uint64_t reported_to_ = 0;
  memory::HostSpan span_;
  std::shared_ptr<std::byte> bounce_;
  std::uint64_t bounce_used_ = 0;
  std::vector<Piece> pieces_;
};

}  // namespace tensorferry::device
