#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "device/cuda/lane.h"
#include "memory/pinning/pending_copy.h"
#include "memory/pinning/pinner.h"

namespace tensorferry::device {

// Queues plain copies on a lane, as one part of a completion: straight from or to registered
// memory, split at each registration's edge, and otherwise through bounce buffers. Small copies
// share a buffer. It needs a Context::Scope throughout.
class Copier {
 public:
  Copier(std::shared_ptr<Lane> lane, std::shared_ptr<Completion> completion,
         const Waiting& waiting);
  // The part ends when all that was queued has.
  ~Copier();
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;

  Lane& lane() const { return *lane_; }

  // These throw DeviceError, and whatever ends a wait.
  void Queue(Direction direction, std::byte* host, CUdeviceptr device, std::uint64_t size);
  // For bytes of our own, which need not outlive the call.
  void Upload(const void* host, CUdeviceptr device, std::uint64_t size);

 private:
  // Bytes that are to go on from the bounce buffer, once they have arrived in it.
  struct Piece {
    const std::byte* from;
    std::byte* to;
    std::uint64_t size;
  };

  void Look(const std::byte* host);
  void Issue(Direction direction, std::byte* host, CUdeviceptr device, std::uint64_t size) const;
  // Returns how many of the bytes it took.
  std::uint64_t Bounce(Direction direction, std::byte* host, CUdeviceptr device,
                       std::uint64_t size);
  void HandOver(bool is_last);

  std::shared_ptr<Lane> lane_;
  std::shared_ptr<Completion> completion_;
  const Waiting& waiting_;

  std::shared_ptr<memory::PendingCopy> pending_ = std::make_shared<memory::PendingCopy>();
  memory::Window window_;
  std::shared_ptr<std::byte> bounce_;
  std::uint64_t bounce_used_ = 0;
  std::vector<Piece> pieces_;
};

}  // namespace tensorferry::device
