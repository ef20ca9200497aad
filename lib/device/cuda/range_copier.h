#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "device/cuda/side_stream.h"
#include "memory/pinning/pending_copy.h"
#include "memory/pinning/pinner.h"

namespace tensorferry::device {

// Queues copies of contiguous ranges on a side stream, as one part of a Completion. Registered
// memory is copied directly, split at each registration's edge. Other memory goes through bounce
// buffers. Small copies share a buffer. It needs a Context::Scope throughout.
class RangeCopier {
 public:
  RangeCopier(std::shared_ptr<SideStream> side, std::shared_ptr<Completion> completion,
              const WaitLimit& waiting);
  // The part ends once all the queued copies have ended.
  ~RangeCopier();
  RangeCopier(const RangeCopier&) = delete;
  RangeCopier& operator=(const RangeCopier&) = delete;

  SideStream& side() const { return *side_; }

  // These throw DeviceError, and whatever ends a wait.
  void Queue(Direction direction, std::byte* host, CUdeviceptr device, std::uint64_t size);
  // For bytes of our own, which need not outlive the call.
  void Upload(const void* host, CUdeviceptr device, std::uint64_t size);

 private:
  // Bytes to copy out of the bounce buffer, once the GPU has written them there.
  struct Piece {
    const std::byte* from;
    std::byte* to;
    std::uint64_t size;
  };

  void FindSpan(const std::byte* host);
  void Issue(Direction direction, std::byte* host, CUdeviceptr device, std::uint64_t size) const;
  // Returns how many of the bytes it took.
  std::uint64_t Bounce(Direction direction, std::byte* host, CUdeviceptr device,
                       std::uint64_t size);
  void ReleaseWhenCopied(bool is_last);

  std::shared_ptr<SideStream> side_;
  std::shared_ptr<Completion> completion_;
  const WaitLimit& waiting_;

  std::shared_ptr<memory::PendingCopy> pending_ = std::make_shared<memory::PendingCopy>();
  memory::HostSpan span_;
  std::shared_ptr<std::byte> bounce_;
  std::uint64_t bounce_used_ = 0;
  std::vector<Piece> pieces_;
};

}  // namespace tensorferry::device
