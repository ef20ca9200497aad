#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <unordered_map>

#include "channel/registry.h"
#include "channel/shm/handoff_socket.h"
#include "channel/shm/lender.h"
#include "channel/shm/loans.h"
#include "memory/staging.h"

namespace tensorferry::channel {

// Our end of the handoff socket over which one same-node peer lends us memory.
class Borrower {
 public:
  Borrower(io::Fd socket, const Resources& resources, std::function<void()> on_ready);
  // The peer sees a hang-up only when the last payload from Open has gone too.
  ~Borrower();

  // Takes in segments, retirements and recalls.
  void Pump(const OnMalformed& on_malformed);

  bool HasSegment(std::uint64_t id) const {
    return segments_.contains(id) || gpu_segments_->contains(id);
  }
  // Throws Corrupt for a loan outside its segment, and Expired for one that was recalled.
  OpenedOffer Open(const Loan& loan, std::uint64_t size);

  PeerId lender() const { return lender_; }  // 0 until it has said.
  bool hung_up() const { return hung_up_; }

 private:
  bool Handle(const pb::Handoff& packet, io::Fd fd);
  bool TakeRing(int signal, io::Fd fd);
  void Take(std::uint64_t id, memory::Tier tier, io::Fd fd);
  void TakeGpuMemory(device::DeviceSegment::Description description, io::Fd fd);

  std::shared_ptr<HandoffSocket> socket_;
  const Resources resources_;
  std::shared_ptr<transport::RingPair> offered_;
  std::optional<transport::RingReader> ring_;
  bool has_had_ring_ = false;
  PeerId lender_ = 0;
  bool hung_up_ = false;
  LoanCursor cursor_;
  // Null for one that could not be mapped.
  std::unordered_map<std::uint64_t, std::shared_ptr<memory::Segment>> segments_;
  // The same, and null until it has been mapped. The job that does so may outlive this.
  using GpuSegments = std::unordered_map<std::uint64_t, std::shared_ptr<device::DeviceSegment>>;
  const std::shared_ptr<GpuSegments> gpu_segments_ = std::make_shared<GpuSegments>();
};

}  // namespace tensorferry::channel
